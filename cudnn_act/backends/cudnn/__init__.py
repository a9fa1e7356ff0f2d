"""The cuDNN backend, on a ctypes binding to libcudnn.

cuDNN refuses empty tensors and 2**31 elements, and aborts the process on a second destroy. Its
activation calls have been deprecated since version 9.0, and 9.29 still exports them.
"""
