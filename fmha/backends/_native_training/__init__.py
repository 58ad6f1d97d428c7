"""How calls reach the native training kernels, CUDA and HIP alike: one pair of C structs."""
