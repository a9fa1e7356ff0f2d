"""Reading a DLPack capsule. NumPy's reader refuses bfloat16; CuPy's drops the read-only flag."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from cudnn_act.arrays.base import c_strides
from cudnn_act.support import dtypes
from cudnn_act.support.sizes import Shape

#: DLDeviceType: host memory, pageable and pinned; CUDA memory, plain and managed.
HOST_TYPES, CUDA_TYPES = (1, 3), (2, 13)
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_READ_ONLY, _IS_COPY = 1, 2


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class _Table(ctypes.Structure):
    """The C exchange table, up to the function that describes an array without exporting it."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("describe", ctypes.c_size_t),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describer(kind: type) -> int:
    """The address of a type's C function ``describe(array, DLTensor *)``, or 0 if it has none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if not _is_named(capsule, b"dlpack_exchange_api"):
        return 0
    table = _Table.from_address(_contents(capsule, b"dlpack_exchange_api"))
    return table.describe if table.major == 1 else 0


class Exported(NamedTuple):
    """An array as a protocol describes it. The memory lives as long as ``owner``."""

    pointer: int
    dtype: dtypes.DType
    shape: Shape
    strides: Shape
    #: None where the protocol has no way to say.
    writable: bool | None
    owner: object


def export(array: Any, **options: int | None) -> Exported:
    """The capsule stays unconsumed, so its own destructor releases the tensor."""
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    writable: bool | None
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
        if managed.major != 1:
            raise TypeError(f"DLPack {managed.major} is not supported; convert to NumPy or CuPy")
        tensor, writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPY)
    else:
        tensor, writable = DLTensor.from_address(_contents(capsule, b"dltensor")), None
    name = f"{_TYPE_CODES.get(tensor.code, f'code {tensor.code} x ')}{tensor.bits}"
    name = _WHOLE_NAMES.get(tensor.code, name)
    dtype = dtypes.named(name if tensor.lanes == 1 else f"{name}x{tensor.lanes}", None)
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(step * dtype.size for step in tensor.strides[: tensor.ndim])
    else:
        strides = c_strides(shape, dtype.size)
    return Exported(tensor.data + tensor.byte_offset, dtype, shape, strides, writable, capsule)
