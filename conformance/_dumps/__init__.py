"""Judges the inputs and results of one call that were saved to a file."""
