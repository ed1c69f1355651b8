"""What the quantize and the dequantize stage share."""
