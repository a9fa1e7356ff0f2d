"""The cuDNN backend, on a ctypes binding to libcudnn."""
