"""Check any kernel against the reference."""

from conformance._subject import subject

__all__ = ["subject"]
