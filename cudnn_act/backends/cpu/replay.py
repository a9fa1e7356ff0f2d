"""Repeating a call on NumPy arrays without the interpreter.

A kernel that sweeps the L2 cache evicts the interpreter, whose checks then take several times as
long as in a tight loop: a quarter of a ``relu`` on 1 MiB. So the checks of a repeated call are
compiled too, as two built-in functions. Both take the call's arguments, ``out`` last.

``fingerprint`` gives bytes that are equal only if two calls differ in nothing but addresses.
``replay`` runs such a call and returns its result, or returns None if ``out`` may overlap an input.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cudnn_act.arrays.overlap import Hazard
from cudnn_act.backends.base import Replay
from cudnn_act.backends.cpu import jit
from cudnn_act.backends.cpu.builder import Function, Record, Word, records, words
from cudnn_act.locks import built_once

#: All are in Python's stable ABI.
_DECLARATIONS = """
declare i64 @PyBytes_FromStringAndSize(i64, i64)
declare i64 @PyBytes_AsString(i64)
declare i64 @PyTuple_GetItem(i64, i64)
declare i64 @PyObject_CallNoArgs(i64)
declare void @Py_IncRef(i64)
declare i64 @PyEval_SaveThread()
declare void @PyEval_RestoreThread(i64)
declare i64 @memcpy(i64, i64, i64)"""

_METH_FASTCALL = 0x80
_WRITEABLE = 0x400


class _Object(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_char * (object.__basicsize__ - 8)), *words("type"))


class _Float(_Object):
    _fields_ = words("bits")


class _Dtype(_Object):
    """``code`` spans the kind, the letter, the byte order and the type number."""

    _fields_ = words("scalar_type code")


class _Array(_Object):
    """As in NumPy's C API, whose inline accessors bake it into every compiled extension."""

    _fields_ = (
        *words("data"),
        ("ndim", ctypes.c_int),
        *words("shape strides base dtype"),
        ("flags", ctypes.c_int),
    )


class _Hazard(ctypes.Structure):
    _fields_ = words(" ".join(Hazard._fields))


class _Script(ctypes.Structure):
    """Followed by its hazards, and then by the part of a call that comes before the addresses."""

    _fields_ = words("run hazards head_size")


def _is_a(argument: Word, kind: type) -> Word:
    return Record(_Object, argument).type.equals(id(kind))


def _fingerprint() -> Function:
    """Each argument's type, then an array's layout, a float's bits or anything else's identity."""
    f = Function("fingerprint", 3)
    _, arguments, count = f.parameters
    length = f.variable(count * 2)
    with f.loop(0, count) as n, f.when(_is_a(arguments[n], np.ndarray)):
        length.set(length.get() + Record(_Array, arguments[n]).ndim * 2 + 1)
    result = f.call("PyBytes_FromStringAndSize", 0, length.get() * 8)
    with f.when(result.equals(0)):
        f.leave()
    cursor = f.variable(f.call("PyBytes_AsString", result))

    def put(*values: Word) -> None:
        for value in values:
            cursor.get().store(value)
            cursor.set(cursor.get() + 8)

    with f.loop(0, count) as n:
        argument = arguments[n]
        put(Record(_Object, argument).type)
        with f.when(is_array := _is_a(argument, np.ndarray)):
            array = Record(_Array, argument)
            put(Record(_Dtype, array.dtype).code, array.ndim | array.flags & _WRITEABLE)
            with f.loop(0, array.ndim) as axis:
                put(array.shape[axis], array.strides[axis])
        with f.when(is_float := _is_a(argument, float)):
            put(Record(_Float, argument).bits)
        with f.when((is_array | is_float).equals(0)):
            put(argument)
    f.leave(result)
    return f


def _replay() -> Function:
    """Its ``self`` is a tuple that starts with a script and with what allocates a result."""
    f = Function("replay", 3)
    own, arguments, count = f.parameters
    script = Record(_Script, f.call("PyBytes_AsString", f.call("PyTuple_GetItem", own, 0)))
    hazards = script.address + ctypes.sizeof(_Script)
    call = f.stack(script.head_size + count * 8)
    f.call("memcpy", call, hazards + script.hazards * ctypes.sizeof(_Hazard), script.head_size)
    addresses, slot = call + script.head_size, f.variable(0)
    with f.loop(0, count) as n, f.when(_is_a(arguments[n], np.ndarray)):
        addresses[slot.get()] = Record(_Array, arguments[n]).data
        slot.set(slot.get() + 1)

    with records(_Hazard, hazards, 0, script.hazards) as (_, hazard):
        distance = addresses[hazard.out] - addresses[hazard.other]
        in_place = hazard.may_coincide & distance.equals(0)
        with f.when((hazard.low < distance) & (distance < hazard.high) & in_place.equals(0)):
            f.call("Py_IncRef", id(None), returns="void")
            f.leave(id(None))

    result = f.variable(arguments[count - 1])
    with f.when(given := result.get().differs(id(None))):
        f.call("Py_IncRef", result.get(), returns="void")
    with f.when(given.equals(0)):
        result.set(f.call("PyObject_CallNoArgs", f.call("PyTuple_GetItem", own, 1)))
        with f.when(result.get().equals(0)):
            f.leave()
        addresses[slot.get()] = Record(_Array, result.get()).data
    thread = f.call("PyEval_SaveThread")
    f.call(script.run, call)
    f.call("PyEval_RestoreThread", thread, returns="void")
    f.leave(result.get())
    return f


class _Method(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *words("address flags doc"))


def _built_in(function: Function) -> Callable[[object], Callable[..., Any]]:
    """Compile ``function``. The result makes a built-in function of it, given its ``self``."""
    target = jit.host()
    source = f"{function}{_DECLARATIONS}\n{target.attributes}"
    code = jit.Code(jit.compile_object(source, target, optimise=True), function.name)
    method = _Method(function.name.encode(), code.address, _METH_FASTCALL)
    # A built-in function reads its definition even while it is freed, which may be during exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((method, code)))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda own: new(ctypes.addressof(method), own, None)


@built_once(None)
def _compiled() -> tuple[Callable[..., bytes], Callable[[object], Callable[..., Any]]] | None:
    probe = np.empty((1, 2, 3))
    seen = _Array.from_address(id(probe))
    if (seen.ndim, seen.dtype, seen.flags) != (probe.ndim, id(probe.dtype), probe.flags.num):
        return None  # a NumPy with another ABI keeps the interpreted checks
    return _built_in(_fingerprint())(None), _built_in(_replay())


def make_replay(
    run: int, head: bytes, hazards: Sequence[Hazard], allocate: Callable[[], Any], owner: object
) -> Replay | None:
    """Replay by the function at ``run``, which takes ``head`` followed by the arrays' addresses.

    ``owner`` keeps alive what those two point to.
    """
    if (compiled := _compiled()) is None:
        return None
    fingerprint, bind = compiled

    def build() -> Callable[..., Any]:
        parts = _Script(run, len(hazards), len(head)), *(_Hazard(*each) for each in hazards)
        return bind((b"".join(map(bytes, parts)) + head, allocate, owner))

    return Replay(fingerprint, build)
