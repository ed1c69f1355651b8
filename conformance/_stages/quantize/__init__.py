"""The quantize stage: floats to codes, and to scales if the format has them."""
