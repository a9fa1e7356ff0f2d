"""NumPy arrays, and lists."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from cudnn_act import dtypes
from cudnn_act.arrays.base import Glance, Library, Spec, View, make, read_only
from cudnn_act.devices.base import HOST

# NumPy's C ABI puts the data pointer right after the object header. Reading it there costs a
# tenth of `array.ctypes.data`, which would be most of a small call.
_word_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__

#: The supported dtypes in the native byte order, as they are met.
_NATIVE: dict[Any, dtypes.DType] = {}


class NumPy(Library):
    glance = Glance(
        operator.attrgetter("dtype", "shape", "strides", "flags.num"),
        lambda array: _word_at(id(array) + _DATA_OFFSET).value,
        (np.ndarray,),
    )

    def view(self, array: Any, write: bool) -> View:
        dtype = _NATIVE.get(array.dtype) if type(array) is np.ndarray else None
        if dtype is None:
            array = _plain(array, write)
            dtype = dtypes.from_numpy(array.dtype)
            _NATIVE[dtype.numpy] = dtype
        if write and not array.flags.writeable:
            raise read_only()
        spec = make(Spec, (self, HOST, dtype, array.shape, array.strides))
        return make(View, (_word_at(id(array) + _DATA_OFFSET).value, spec, array))

    def is_copied(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and not array.dtype.isnative

    def constructor(self, spec: Spec) -> Callable[[], Any]:
        new: Any = np.ndarray
        return functools.partial(new, spec.shape, spec.dtype.numpy, None, 0, spec.strides)

    def empty(self, spec: Spec, queue: Any) -> View:
        array = self.constructor(spec)()
        return make(View, (_word_at(id(array) + _DATA_OFFSET).value, spec, array))


def _plain(array: Any, write: bool) -> Any:
    if not isinstance(array, np.ndarray):
        if write:
            raise TypeError(f"out must be an array, got a {type(array).__name__}")
        converted = np.asarray(array)
        return converted.astype(np.float64) if converted.dtype.kind in "iuf" else converted
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(array, masked.MaskedArray):
        raise TypeError("masked arrays are not supported; pass x.filled(value) or x.data")
    if array.dtype.isnative:
        return array
    if write:
        raise ValueError(f"out has the other byte order ({array.dtype.str}); pass a native array")
    return array.astype(array.dtype.newbyteorder("="))


LIBRARY = NumPy()
