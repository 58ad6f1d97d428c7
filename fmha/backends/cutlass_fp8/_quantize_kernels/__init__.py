"""The Triton kernels that quantize. `_quantize` defines their arguments and says what they make."""
