"""Score and mask functions as data: traced, differentiated, evaluated, and lowered for kernels."""
