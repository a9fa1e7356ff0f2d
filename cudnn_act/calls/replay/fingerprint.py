"""Compiled code that turns a call's arguments into a key, by reading the objects' C structures.

Two calls have the same fingerprint only if they differ in nothing but their arrays' addresses.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterable

import numpy as np

from cudnn_act.arrays import dlpack
from cudnn_act.arrays.base import Attributes, Exchange
from cudnn_act.backends.cpu.builder import Function, Record, Word, permanent, words

#: A call with more arrays or a longer fingerprint than this has none.
MOST_ARRAYS, _MOST_WORDS = 64, 256

_WRITEABLE = 0x400


class _Object(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_char * (object.__basicsize__ - 8)), *words("type"))


class _Float(_Object):
    _fields_ = words("bits")


class _Dtype(_Object):
    """``code`` spans the kind, the letter, the byte order and the type number."""

    _fields_ = words("scalar_type code")


class _NumPyArray(_Object):
    """As in NumPy's C API, whose inline accessors bake it into every compiled extension."""

    _fields_ = (
        *words("data"),
        ("ndim", ctypes.c_int),
        *words("shape strides base dtype"),
        ("flags", ctypes.c_int),
    )


class _ExchangeFields(ctypes.Structure):
    """An ``Exchange``, with the function of its table that describes an array. All 0 at first."""

    _fields_ = words("type other_type is_plain is_negated has_known_dtype describe")


class _AttributesFields(ctypes.Structure):
    _fields_ = words(" ".join(Attributes._fields))


_EXCHANGE, _ATTRIBUTES = permanent((_ExchangeFields(), _AttributesFields()))


class Found(ctypes.Structure):
    """The fingerprint so far, the arrays that have been met, and a reference to drop, or 0.

    ``is_vouched_for`` is set by the caller, if it knows that no framework has to see this call.
    """

    _fields_ = (
        *words("length count held is_vouched_for"),
        ("fingerprint", ctypes.c_int64 * _MOST_WORDS),
        ("arrays", ctypes.c_int64 * MOST_ARRAYS),
        ("addresses", ctypes.c_int64 * MOST_ARRAYS),
    )


def can_read_numpy() -> bool:
    probe = np.empty((1, 2, 3))
    seen = _NumPyArray.from_address(id(probe))
    return (seen.ndim, seen.dtype, seen.flags) == (probe.ndim, id(probe.dtype), probe.flags.num)


@functools.cache
def admit(reader: Exchange | Attributes) -> None:
    """From now on these arrays have fingerprints too. Each kind of reader serves one library."""
    permanent(reader)
    if isinstance(reader, Attributes):
        _ATTRIBUTES.read, _ATTRIBUTES.type = id(reader.read), id(reader.type)
    elif describe := dlpack.describer(reader.types[0]):
        _EXCHANGE.describe, _EXCHANGE.is_plain = describe, id(reader.is_plain)
        _EXCHANGE.is_negated = id(reader.is_negated)
        _EXCHANGE.has_known_dtype = id(reader.has_known_dtype)
        _EXCHANGE.type, _EXCHANGE.other_type = map(id, reader.types)


def definitions() -> list[Function]:
    return [_fingerprint(), _argument(), _address()]


def _is_a(argument: Word, kind: type) -> Word:
    return Record(_Object, argument).type.equals(id(kind))


def _exchange(f: Function, argument: Word) -> tuple[Record, Word]:
    """The exchange, and whether ``argument`` is one of its arrays."""
    exchange, kind = (
        Record(_ExchangeFields, f.address_of(_EXCHANGE)),
        Record(_Object, argument).type,
    )
    return exchange, kind.equals(exchange.type) | kind.equals(exchange.other_type)


def _described(f: Function, exchange: Record, array: Word) -> Record:
    """The array as DLPack has it. If that fails, the function returns 0."""
    tensor = Record(dlpack.DLTensor, f.stack(ctypes.sizeof(dlpack.DLTensor)))
    with f.when(f.call_int(exchange.describe, array, tensor.address)):
        f.call("PyErr_Clear", returns="void")
        f.leave()
    return tensor


def _fingerprint() -> Function:
    """Fill in a ``Found`` for a call's parts, each an argument or a tuple. Gives bytes, or 0."""
    f = Function("fingerprint", 3)
    found, parts, count = Record(Found, f.parameters[0]), *f.parameters[1:]
    found.set(length=0, count=0, held=0)

    def take(argument: Word, place: Word | int) -> None:
        with f.when(f.call("argument", found.address, argument, place).equals(0)):
            f.leave()

    with f.loop(0, count) as n:
        with f.when(is_tuple := _is_a(parts[n], tuple)):
            size = f.call("PyTuple_Size", parts[n])
            with f.when(size.equals(0)):  # it would have the key of a call without it
                f.leave()
            with f.loop(0, size) as item:
                take(f.call("PyTuple_GetItem", parts[n], item), n + 1)
        with f.when(is_tuple.equals(0)):
            take(parts[n], 0)
    f.leave(f.call("PyBytes_FromStringAndSize", found.fingerprint, found.length * 8))
    return f


def _argument() -> Function:
    """Add one argument: its type, the tuple it is in, and its layout, value or identity."""
    f = Function("argument", 3)
    found, argument, place = Record(Found, f.parameters[0]), *f.parameters[1:]

    def put(*values: Word) -> None:
        with f.when(found.length > _MOST_WORDS - len(values)):
            f.leave()
        for value in values:
            found.fingerprint[found.length] = value
            found.set(length=found.length + 1)

    def finish_array(address: Word, ndim: Word, axis: Callable[[Word], Iterable[Word]]) -> None:
        with f.when(found.count >= MOST_ARRAYS):
            f.leave()
        with f.loop(0, ndim) as n:
            put(*axis(n))
        found.arrays[found.count], found.addresses[found.count] = argument, address
        found.set(count=found.count + 1)
        f.leave(1)

    def integer(row: Word, n: Word | int) -> Word:
        return f.call("PyLong_AsSsize_t", f.call("PyTuple_GetItem", row, n))

    def require(question: Word, wanted: bool = True) -> None:
        answer = f.call("PyObject_CallOneArg", question, argument)
        f.call("Py_DecRef", answer, returns="void")
        with f.when(answer.differs(id(wanted))):
            f.leave()

    # One word holds both: the addresses of two types differ by far more than any `place`.
    put(Record(_Object, argument).type + place)
    with f.when(argument.equals(id(None))):
        f.leave(1)
    with f.when(_is_a(argument, np.ndarray)):
        array = Record(_NumPyArray, argument)
        put(Record(_Dtype, array.dtype).code, array.ndim | array.flags & _WRITEABLE)
        finish_array(array.data, array.ndim, lambda n: (array.shape[n], array.strides[n]))
    with f.when(_is_a(argument, float)):
        put(Record(_Float, argument).bits)
        f.leave(1)
    with f.when(_is_a(argument, int)):
        overflow = f.stack(8)
        overflow.store(0)
        put(f.call("PyLong_AsLongLongAndOverflow", argument, overflow))
        f.leave(overflow.load().equals(0))
    with f.when(_is_a(argument, str) | _is_a(argument, bool)):  # the recording keeps it alive
        put(argument)
        f.leave(1)
    exchange, is_exchanged = _exchange(f, argument)
    with f.when(is_exchanged):
        with f.when(found.is_vouched_for):
            require(exchange.is_negated, False)
        with f.when(found.is_vouched_for.equals(0)):
            require(exchange.is_plain)
        tensor = _described(f, exchange, argument)
        with f.when(tensor.data.equals(0)):  # it has no memory
            f.leave()
        with f.when(tensor.bits.equals(8)):
            require(exchange.has_known_dtype)
        put(
            tensor.at("device_type").load(), tensor.at("ndim").load()
        )  # with the device's id, the dtype
        start = tensor.data + tensor.byte_offset
        finish_array(start, tensor.ndim, lambda n: (tensor.shape[n], tensor.strides[n]))
    attributes = Record(_AttributesFields, f.address_of(_ATTRIBUTES))
    with f.when(Record(_Object, argument).type.equals(attributes.type)):
        f.call("Py_DecRef", found.held, returns="void")
        found.set(held=f.call("PyObject_CallOneArg", attributes.read, argument))
        with f.when(row := found.held):
            dtype, shape, strides = (f.call("PyTuple_GetItem", row, n) for n in (2, 3, 4))
            put(integer(row, 1), Record(_Dtype, dtype).code, ndim := f.call("PyTuple_Size", shape))
            finish_array(integer(row, 0), ndim, lambda n: (integer(shape, n), integer(strides, n)))
    return f


def _address() -> Function:
    """That of an array which has just been allocated, or 0 if it is of no known type."""
    f = Function("address", 1)
    (array,) = f.parameters
    with f.when(_is_a(array, np.ndarray)):
        f.leave(Record(_NumPyArray, array).data)
    exchange, is_exchanged = _exchange(f, array)
    with f.when(is_exchanged):
        tensor = _described(f, exchange, array)
        f.leave(tensor.data + tensor.byte_offset)
    return f
