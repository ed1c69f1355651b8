"""Judges a swizzle, and finds where its items went."""
