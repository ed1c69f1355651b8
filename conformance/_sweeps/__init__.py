"""The exhaustive level: every float32 bit pattern through an encoder or a quantizer."""

from conformance._sweeps.plans import is_swept, obstacle, plan

__all__ = ["is_swept", "obstacle", "plan"]
