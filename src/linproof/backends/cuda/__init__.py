"""The backend for NVIDIA's GPUs, on CuPy, cuBLAS, NCCL and our own kernels."""
