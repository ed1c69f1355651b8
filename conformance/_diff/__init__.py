"""Finds the inputs on which two subjects give other bits, and why."""
