"""Thread programs as CUDA C and OpenCL C."""
