"""The CUDA driver and cuBLAS. Nothing here is loaded or started until device memory needs it."""
