"""The judge of casts, which sees every value of a stage's input beside its result."""
