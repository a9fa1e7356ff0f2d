"""The CUDA backend: generated kernels, compiled by NVRTC and launched as CuPy RawKernels."""
