"""Real CuPy on two simulated GPUs. This is a test of the logic, and no evidence about hardware.

`runtime` swaps the entries of CuPy's Cython C-API tables before CuPy is imported, `device` holds
the streams and memory behind them, `kernels` runs the generated CUDA source through g++, and
`cudnn` stands in for the four cuDNN calls that need a GPU. A test that wants CUDA tensors adds
`torch_cuda`.
"""

from testkit.simulator import cudnn, kernels, runtime
from testkit.simulator.device import MACHINE

__all__ = ["MACHINE", "install"]


def install(real_nvrtc=False):
    runtime.install()
    kernels.install(real_nvrtc)
    cudnn.install()
