"""NumPy arrays, and whatever NumPy can read as one."""

from __future__ import annotations

import array as standard
import ctypes
import functools
import itertools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_act.arrays.base import ArrayLibrary, HostArray, Spec, View, c_strides, make, read_only
from cudnn_act.devices.base import HOST
from cudnn_act.support import dtypes

# NumPy's C ABI puts the data pointer right after the object header. Reading it there costs a
# tenth of `array.ctypes.data`, which would be most of a small call.
_word_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__

#: The supported dtypes in the native byte order, as they are met.
_NATIVE: dict[np.dtype[np.generic], dtypes.DType] = {}
#: NumPy reads these where they lie.
_BUFFERS = (memoryview, standard.array, ctypes.Array)
_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__buffer__")
#: NumPy reads no deeper into nested lists.
_MOST_AXES = 64
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def can_convert(value: object) -> bool:
    return isinstance(value, (Sequence, *_BUFFERS)) or any(hasattr(value, p) for p in _PROTOCOLS)


def _constructor(spec: Spec) -> Callable[[], HostArray]:
    if spec.strides == c_strides(spec.shape, spec.dtype.size) and 0 not in spec.shape:
        return functools.partial(np.empty, spec.shape, spec.dtype.numpy)  # in 60% of the time
    new: Callable[..., HostArray] = np.ndarray
    return functools.partial(new, spec.shape, spec.dtype.numpy, None, 0, spec.strides)


class NumPy(ArrayLibrary):
    constructor = staticmethod(_constructor)

    def view(self, array: HostArray, write: bool) -> View:
        dtype = _NATIVE.get(array.dtype) if type(array) is np.ndarray else None
        if dtype is None:
            spelled = "x" if isinstance(array, np.ndarray) else "np.asarray(x)"
            array = _plain(array, write)
            dtype = dtypes.named(array.dtype.name, spelled)
            if dtype.is_index and spelled != "x":  # `refusal` would advise a method that it lacks
                raise dtypes.refusal(dtype, dtypes.advice(dtype, spelled))
            _NATIVE[dtype.numpy] = dtype
        if write and not array.flags.writeable:
            raise read_only()
        spec = make(Spec, (self, HOST, dtype, array.shape, array.strides))
        return _word_at(id(array) + _DATA_OFFSET).value, spec, array

    def empty(self, spec: Spec, queue: object) -> tuple[int, object]:
        array = np.ndarray(spec.shape, spec.dtype.numpy, None, 0, spec.strides)
        return _word_at(id(array) + _DATA_OFFSET).value, array

    def is_copied(self, array: object) -> bool:
        if isinstance(array, (np.ndarray, *_BUFFERS)):
            return not np.asarray(array).dtype.isnative
        return not isinstance(array, list | tuple)  # nobody expects a plan to follow a list

    def memory(self, array: HostArray) -> object:
        # NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.
        return array, weakref.ref(array.base if isinstance(array.base, np.ndarray) else array)

    def download(self, array: object) -> HostArray:
        return _plain(array, False)


def _plain(array: object, write: bool) -> HostArray:
    if not isinstance(array, np.ndarray):
        if write and not isinstance(array, _BUFFERS):
            raise TypeError(f"out must be an array, got a {type(array).__name__}")
        array = _converted(array)
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(array, masked.MaskedArray):
        raise TypeError("masked arrays are not supported; pass x.filled(value) or x.data")
    if array.dtype.isnative:
        return array
    if write:
        raise ValueError(f"out has the other byte order ({array.dtype.str}); pass a native array")
    return array.astype(array.dtype.newbyteorder("="))


def _converted(value: object) -> HostArray:
    if not isinstance(value, Sequence) or isinstance(value, (*_BUFFERS, bytes, bytearray)):
        return np.asanyarray(value)
    container, item = type(value).__name__, _array_type_in(value)
    unreadable = (
        f"a {container} of arrays that NumPy cannot read is not one array; call the op on each, "
        "or if their shapes are equal join them with their library's stack function"
    )
    try:
        converted = np.asarray(value)
    except (TypeError, RuntimeError) as error:  # whose advice is to move the items to the host
        raise TypeError(unreadable) from error
    except ValueError as error:
        if item is None:
            raise
        raise ValueError(unreadable) from error
    if item is not None and converted.dtype == object:
        raise TypeError(unreadable)
    if converted.dtype.kind in "iuf":
        converted = converted.astype(np.float64)
    if item is not None:
        _warn(
            f"a {container} of arrays ({item.__name__}) is copied into one {converted.dtype} NumPy "
            "array, and the op runs once on that; call it for each tensor or array instead, or "
            "join them first with their library's stack function"
        )
    return converted


def _array_type_in(sequence: Sequence[object]) -> type | None:
    """The type of an array that it holds at any depth, or None if it holds none."""
    items: Sequence[Any] = sequence
    for _ in range(_MOST_AXES):
        nested = set()
        for kind in dict.fromkeys(map(type, items)):
            if issubclass(kind, np.generic | str | bytes):
                continue
            if issubclass(kind, _BUFFERS) or any(hasattr(kind, p) for p in (*_PROTOCOLS, "ndim")):
                return kind
            if issubclass(kind, Sequence):
                nested.add(kind)
        if not nested:
            break
        rows = {id(item): item for item in items if type(item) in nested}
        items = list(itertools.chain.from_iterable(rows.values()))
    return None


def _warn(message: str) -> None:
    """Warn at the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


LIBRARY = NumPy()
