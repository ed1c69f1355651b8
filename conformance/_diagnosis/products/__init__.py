"""The judge of GEMMs, which sees only sums."""
