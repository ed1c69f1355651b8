"""Judges and diagnoses an operation whose model is a formula, by the intervals that it gives."""
