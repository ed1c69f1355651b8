"""Check any kernel against the reference."""
