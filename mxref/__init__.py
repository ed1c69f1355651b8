"""A bit-exact NumPy reference for microscaling formats."""
