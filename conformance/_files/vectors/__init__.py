"""Test vectors for implementations that Python cannot call: export, and verification of their outputs."""
