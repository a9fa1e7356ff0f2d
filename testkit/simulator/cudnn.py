"""Stand-ins for the cuDNN calls that need a GPU. They read the real library's descriptors back."""

import ctypes
import threading
from ctypes import byref, c_double, c_int, c_void_p

import numpy as np

from testkit.simulator.device import MACHINE, Violation

BAD_PARAM = 2000
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16}

#: By cudnnActivationMode_t. Identity is missing, as it is from cuDNN's forward and backward.
_FORWARD = {
    0: lambda x, c: 1 / (1 + np.exp(-x)),
    1: lambda x, c: np.maximum(x, 0),
    2: lambda x, c: np.tanh(x),
    3: lambda x, c: np.minimum(np.maximum(x, 0), c),
    4: lambda x, c: np.where(x > 0, x, c * (np.exp(x) - 1)),  # without expm1, so it cancels near 0
}
#: In the kernels of cuDNN 9.19, all but clipped ReLU work from y. What that one reads is unknown,
#: so here it depends on both, and shows if they are swapped.
_SLOPE = {
    0: lambda x, y, c: y * (1 - y),
    1: lambda x, y, c: y > 0,
    2: lambda x, y, c: 1 - y * y,
    3: lambda x, y, c: (y > 0) & (x <= c),  # 1 at the ceiling, as was reported of cuDNN 7.4
    4: lambda x, y, c: np.where(y >= 0, 1, y + c),
}


class StandIn:
    def __init__(self, dll):
        self.dll = dll
        self.handles = {}

    def cudnnCreate(self, out):  # noqa: N802
        MACHINE.outside_capture("a cuDNN handle was made")
        out[0] = MACHINE.add(self.handles, {"device": MACHINE.device, "stream": 0})

    def cudnnSetStream(self, handle, stream):  # noqa: N802
        self.handles[handle].update(stream=stream or 0, thread=threading.get_ident())

    def cudnnActivationForward(self, handle, activation, alpha, xd, x, beta, yd, y):  # noqa: N802
        mode, propagate, coefficient = self._activation(activation)

        def compute(x):
            hidden = mode in (1, 3) and not propagate
            x = np.where(np.isnan(x), 0, x) if hidden else x
            return _FORWARD[mode](x, x.dtype.type(coefficient))

        self._launch("cudnnActivationForward", handle, alpha, beta, compute, (xd, x), (yd, y))

    def cudnnActivationBackward(self, handle, activation, alpha, *rest):  # noqa: N802
        mode, _, coefficient = self._activation(activation)
        y, dy, x, beta, dx = rest[0:2], rest[2:4], rest[4:6], rest[6], rest[7:9]

        def compute(y, dy, x):
            return dy * _SLOPE[mode](x, y, y.dtype.type(coefficient))

        self._launch("cudnnActivationBackward", handle, alpha, beta, compute, y, dy, x, dx)

    def _activation(self, descriptor):
        mode, propagate, coefficient = c_int(), c_int(), c_double()
        getter = self.dll.cudnnGetActivationDescriptor
        assert not getter(c_void_p(descriptor), byref(mode), byref(propagate), byref(coefficient))
        assert mode.value in _FORWARD
        return mode.value, propagate.value, coefficient.value

    def _array(self, descriptor, address):
        fields = [c_int() for _ in range(9)]
        assert not self.dll.cudnnGetTensor4dDescriptor(c_void_p(descriptor), *map(byref, fields))
        dtype, count = np.dtype(_DTYPES[fields[0].value]), np.prod([f.value for f in fields[1:5]])
        return np.frombuffer(
            (ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype
        )

    def _launch(self, name, handle, alpha, beta, compute, *tensors):
        state = self.handles[handle]
        if (state["device"], state["thread"]) != (MACHINE.device, threading.get_ident()):
            raise Violation("a cuDNN handle of another device or thread was used")
        if MACHINE.capabilities[MACHINE.device] < 75:
            raise Violation("this cuDNN has no code for a GPU before sm_75")
        *inputs, out = (self._array(*tensor) for tensor in tensors)
        scalar = c_double if out.dtype == np.float64 else ctypes.c_float
        alpha, beta = (scalar.from_address(factor).value for factor in (alpha, beta))

        arithmetic = np.promote_types(out.dtype, np.float32)

        def action():
            with np.errstate(all="ignore"):
                result = alpha * compute(*(array.astype(arithmetic) for array in inputs))
                out[:] = result + beta * out.astype(arithmetic) if beta else result

        MACHINE.launch(name, state["stream"], [address for _, address in tensors], action)


def install():
    from cudnn_act.backends.cudnn.library import library
    from cudnn_act.errors import BackendUnavailableError

    try:
        dll = library().dll
    except BackendUnavailableError:
        return
    stand_in = StandIn(dll)

    def replace(name):
        def guarded(*args):
            with MACHINE.lock:
                MACHINE.calls[name] += 1
                try:
                    getattr(stand_in, name)(*args)
                except Exception as error:
                    MACHINE.violations.append(error)
                    return BAD_PARAM
            return 0

        setattr(dll, name, ctypes.CFUNCTYPE(c_int, *getattr(dll, name).argtypes)(guarded))

    for name in filter(lambda name: name.startswith("cudnn"), vars(StandIn)):
        replace(name)
