"""What the cast operations share.

Encode and quantize *narrow* floats to codes; decode and dequantize *widen* codes to floats. Each direction has a model
made of named steps, and a list of faults, each of which bends one step. `search` looks for the faults under which the
model gives what the subject gave.
"""
