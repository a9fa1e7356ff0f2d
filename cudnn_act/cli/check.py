"""Test each working backend on this machine against NumPy in float64."""

from __future__ import annotations

import argparse
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import cudnn_act as ca
from cudnn_act.arrays import cupy_arrays, library_of
from cudnn_act.backends.opencl.driver import working_device
from cudnn_act.calls import dispatch
from cudnn_act.devices import cuda, gpu, opencl
from cudnn_act.support.dtypes import DType

#: Takes the backend and a function that moves an array there. Gives the result and the reference.
Case = Callable[[str, Callable[[Any], Any]], tuple[Any, Any]]

# This looks for a broken driver or compiler, not for a last bit: the test suite proves the bounds.
_TOLERANCE = {DType.FLOAT16: 2e-3, DType.BFLOAT16: 1.6e-2, DType.FLOAT32: 2e-6}
_REFERENCES: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "tanh": np.tanh,
    "celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
}
_CUDNN_MODES = ("relu", "sigmoid", "tanh")
_SHAPE = (3, 5, 7, 7)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        choices=dispatch.NAMES,
        help="test only this one, and fail if it is unavailable; may be repeated",
    )
    parser.epilog = "Exit status: 0 if all passed, 1 if a test failed, 3 if a backend is missing."


def _data(dtype: DType = DType.FLOAT32) -> Any:
    return np.linspace(-6, 6, math.prod(_SHAPE)).reshape(_SHAPE).astype(dtype.numpy)


def _activation(name: str, dtype: DType, backend: str, put: Callable[[Any], Any]) -> Any:
    x = _data(dtype)
    return getattr(ca, name)(put(x), backend=backend), _REFERENCES[name](x.astype(np.float64))


def _gradient(backend: str, put: Callable[[Any], Any]) -> Any:
    x = _data()
    return ca.tanh.backward(put(x), put(x), backend=backend), x / np.cosh(x.astype(np.float64)) ** 2


def _fused(backend: str, put: Callable[[Any], Any]) -> Any:
    x, w = _data(), np.arange(_SHAPE[1], dtype=np.float32)
    block = ca.fuse(lambda x, w: ca.relu(ca.scale_shift(x, w)) + x)
    expected = np.maximum(x * w.astype(np.float64)[:, None, None], 0) + x
    return block(put(x), put(w), backend=backend), expected


def _summed(backend: str, put: Callable[[Any], Any]) -> Any:
    x = abs(_data())
    arrays = put(x), put(x), put(np.ones(_SHAPE[1], np.float32))
    found = ca.scale_shift.backward(*arrays, wrt="weights", backend=backend)
    return found, (x.astype(np.float64) ** 2).sum((0, 2, 3))


def _cases(backend: str) -> Iterator[tuple[str, Case]]:
    for name in _CUDNN_MODES if backend == "cudnn" else _REFERENCES:
        yield f"{name} float32", functools.partial(_activation, name, DType.FLOAT32)
    yield "sigmoid float16", functools.partial(_activation, "sigmoid", DType.FLOAT16)
    yield "tanh gradient", _gradient
    if backend != "cudnn":
        yield "gelu bfloat16", functools.partial(_activation, "gelu", DType.BFLOAT16)
        yield "fused block", _fused
        yield "summed gradient", _summed


@functools.cache
def _uploader(backend: str) -> Callable[[Any], Any]:
    if backend == "cpu":
        return np.asarray
    if backend == "opencl":
        cl = opencl.pyopencl()
        return functools.partial(
            cl.array.to_device, cl.CommandQueue(cl.Context([working_device()]))
        )
    return functools.partial(cupy_arrays.upload, device=gpu.gpu(cuda.runtime().getDevice()))


def _problem(case: Case, backend: str) -> str | None:
    try:
        found, expected = case(backend, _uploader(backend))
        library = library_of(found)
        assert library is not None
        found = library.download(found)
    except Exception as error:  # whatever a broken driver raises is a result here
        return f"{type(error).__name__}: {error}"
    error_size = np.max(abs(found.astype(np.float64) - expected) / np.maximum(abs(expected), 1))
    return None if error_size <= _TOLERANCE[DType(found.dtype.name)] else f"off by {error_size:.1e}"


def run(arguments: argparse.Namespace) -> int:
    available = ca.available_backends()
    rows = []
    failures: list[str] = []
    for backend in arguments.backend or dispatch.NAMES:
        if backend not in available:
            rows.append((backend, "unavailable", "see `cudnn-act info`"))
            continue
        cases, before = list(_cases(backend)), len(failures)
        print(f"{backend} ", end="", file=sys.stderr, flush=True)
        for title, case in cases:
            if problem := _problem(case, backend):
                failures.append(f"{backend}, {title}: {problem}")
            print("F" if problem else ".", end="", file=sys.stderr, flush=True)
        print(file=sys.stderr)
        failed = len(failures) - before
        rows.append(
            (backend, "FAILED" if failed else "ok", f"{len(cases) - failed} of {len(cases)} passed")
        )
    for backend, verdict, detail in rows:
        print(f"{backend:<8} {verdict:<12} {detail}")
    for failure in failures:
        print(failure)
    missing = not available or set(arguments.backend or ()) - set(available)
    return 1 if failures else 3 if missing else 0
