"""The OpenCL backend: generated kernels, built by the device's driver and launched by pyopencl."""
