"""The Python time of a call on CuPy arrays, with the launch itself left out. Needs no GPU.

The arrays are real CuPy arrays over made-up addresses. The kernel, the allocator, events and CuPy's
look-ups of the current device and stream are replaced by stubs, so a real call takes longer.
"""

import functools
import itertools
import json
import subprocess
import sys
import types


def run():
    """In a process of its own, because of what it replaces."""
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__]))


def main():
    import cupy

    import cudnn_act as ca
    from benchmarks.timing import race
    from cudnn_act.backends.cuda import backend
    from cudnn_act.devices import cuda, gpu

    cuda.runtime().getDevice = itertools.repeat(0).__next__
    stream = itertools.repeat(types.SimpleNamespace(ptr=0))
    cupy.cuda.get_current_stream = functools.partial(next, stream)  # with or without a device
    launches = []
    backend.loaded = lambda module, device: {"wide": lambda *args, stream: launches.clear()}
    memory = cupy.cuda.UnownedMemory(1 << 40, 1 << 16, None, 0)
    x, y = (cupy.ndarray(64, "f4", cupy.cuda.MemoryPointer(memory, at)) for at in (0, 512))
    cupy.cuda.set_allocator({y.nbytes: y.data}.get)
    fresh = itertools.cycle(
        [cupy.ndarray(64, "f4", cupy.cuda.MemoryPointer(memory, 256 * n)) for n in range(4, 256)]
    )
    other = types.SimpleNamespace(cuda_stream=8, device_index=0)
    gpu.order = gpu.capturing = lambda *args, **kwargs: None
    gpu.Event, gpu.gpu(0).in_flight.hold = id, lambda *args: None
    contenders = {
        "Repeated": lambda: ca.celu(x),
        "out=": lambda: ca.celu(x, out=y),
        "out= at a new address": lambda: ca.celu(x, out=next(fresh)),
        "On another stream, events aside": lambda: ca.celu(x, out=y, stream=other),
        "Two gradients": lambda: ca.swiglu.backward(x, x, x, wrt=("gate", "up")),
        "plan()": ca.celu.bind(x, out=y),
    }
    print(json.dumps({"seconds": race(contenders, rounds=21)}))


if __name__ == "__main__":
    main()
