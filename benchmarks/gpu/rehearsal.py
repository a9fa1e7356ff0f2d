"""The bench on the simulated device. It runs the report's code, and its times mean nothing."""

import ctypes
import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.gpu.bench import Array, Bench, Call, Replay
from benchmarks.peers import as_tensor
from testkit import rigs, simulator

_FUSIONS = ("swiglu to float8", "block 2048x7x7 NHWC", "layer_norm of 4096x768")


class Rehearsal(Bench):
    """The simulated device's memory is host memory, so torch's peers run on it as CPU tensors."""

    simulated = True
    bytes = 1 << 14
    sizes = (1 << 12, 1 << 15)
    names = ("relu", "gelu")
    dtypes = (np.dtype(np.float16),)
    planes = ((8, 7, 7),)
    fusions = tuple(case._replace(batch=0) for case in Bench.fusions if case.name in _FUSIONS)
    hidden = 48
    models, batch = ("Llama",), 1
    rounds = workers = 1
    torch_device, torch_compiler = "cpu", "eager"

    def __init__(self) -> None:
        if "cupy" not in sys.modules:
            simulator.install()
        super().__init__()
        self.l2_bytes = 1 << 13
        self.peers.remove("CuPy")  # its kernels cannot run there

    def tensor(self, array: Array) -> Array:
        self.stream.synchronize()
        memory = (ctypes.c_char * rigs.span(array)[1]).from_address(array.data.ptr)
        return as_tensor(np.ndarray(array.shape, array.dtype, memory, 0, array.strides))

    def floats(self, result: Array) -> Array:
        if isinstance(result, self.cupy.ndarray):
            return self.rig.get(result).astype(np.float32)
        return result.detach().float().numpy().copy()

    def capture(self, calls: Sequence[Call]) -> Replay:
        replay = super().capture(calls)
        if isinstance(replay.results[0], self.cupy.ndarray):
            return replay

        def run_again() -> None:  # a graph has no record of what torch did on the CPU
            self.stream.synchronize()
            for call, result in zip(calls, replay.results, strict=True):
                result.detach().copy_(call())

        return replay._replace(run=run_again)

    def verify(self) -> None:
        simulator.MACHINE.verify()

    def expect_refusal(self) -> None:
        simulator.MACHINE.violations.clear()
