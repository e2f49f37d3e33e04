"""GPUs: one small interface, with a driver each for CUDA and OpenCL."""
