"""The stage of float arithmetic, whose model is a NumPy reference run on intervals."""
