"""The dequantize stage: codes and scales to exact values."""
