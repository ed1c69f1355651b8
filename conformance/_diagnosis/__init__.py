"""Judges results against an operation's stages, infers the dialect, and finds and describes the causes."""
