"""A recording of a runner's work, as 64-bit words, and the compiled code that follows it.

That code is written with the CPU backend's ``builder``, and calls Python's C API.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cudnn_act.arrays.overlap import Hazard
from cudnn_act.backends.cpu import jit, threads
from cudnn_act.backends.cpu.backend import BACKEND, HostLaunch
from cudnn_act.backends.cpu.builder import (
    Function,
    Record,
    Word,
    flatten,
    permanent,
    records,
    words,
)
from cudnn_act.calls.arguments import Arguments
from cudnn_act.calls.labels import LabelCheck
from cudnn_act.calls.replay import fingerprint
from cudnn_act.calls.replay.fingerprint import MOST_ARRAYS, Found
from cudnn_act.calls.runner import Runner
from cudnn_act.devices.base import HOST
from cudnn_act.errors import BackendUnavailableError
from cudnn_act.support.caches import built_once

_DECLARATIONS = """
declare i64 @PyBytes_AsString(i64)
declare i64 @PyBytes_FromStringAndSize(i64, i64)
declare i64 @PyDict_GetItem(i64, i64)
declare void @PyErr_Clear()
declare i64 @PyErr_Occurred()
declare void @PyEval_RestoreThread(i64)
declare i64 @PyEval_SaveThread()
declare i32 @PyList_Append(i64, i64)
declare i64 @PyList_New(i64)
declare i64 @PyLong_FromSize_t(i64)
declare i64 @PyLong_AsLongLongAndOverflow(i64, i64)
declare i64 @PyLong_AsSsize_t(i64)
declare i64 @PyObject_CallNoArgs(i64)
declare i64 @PyObject_Vectorcall(i64, i64, i64, i64)
declare i64 @PyObject_CallOneArg(i64, i64)
declare i64 @PyTuple_GetItem(i64, i64)
declare i64 @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(i64, i64, i64)
declare i64 @PyTuple_Size(i64)
declare void @Py_DecRef(i64)
declare void @Py_IncRef(i64)
declare i64 @memcpy(i64, i64, i64)"""

_METH_FASTCALL = 0x80


class _Recording(ctypes.Structure):
    """The header. Six lists follow it, and its first six fields are their lengths.

    ``setting`` is the array library's function that gives its thread count, or 0. ``launch`` is 0,
    or ``Runner.launch`` for a call that needs Python from there on, as on a GPU.
    """

    _fields_ = words("hazards checks constructors written steps results is_tuple setting launch")


class _HazardFields(ctypes.Structure):
    _fields_ = words(" ".join(Hazard._fields))


class _PythonCall(ctypes.Structure):
    """A check gets the address of the slot's array. A report of a write gets the array."""

    _fields_ = words("slot function")


class _KernelCall(ctypes.Structure):
    _fields_ = words("run head head_size")


def record(call: Sequence[object], runner: Runner, arguments: Arguments) -> object:
    """A tuple of the recording's bytes and the objects that they point to, to keep those alive.

    It is None if an array had to be converted first, which only the runner can do.
    """
    fixed = runner.invariants
    parts = itertools.chain.from_iterable(p if type(p) is tuple else (p,) for p in call)
    arrays: list[object] = []
    plain: list[object] = []
    for part in parts:
        (plain if isinstance(part, float | int | str | None) else arrays).append(part)
    if list(map(id, arrays)) != list(map(id, arguments.arrays)) or len(runner.specs) > MOST_ARRAYS:
        return None
    hazards = [word for hazard in runner.hazards for word in hazard]
    scalars = runner.check(arguments)
    steps: list[tuple[object, Any]] = list(zip(runner.launches, scalars, strict=False))
    launches = [each for each, _ in steps if isinstance(each, HostLaunch)]
    heads = [each.head(own) for each, own in steps if isinstance(each, HostLaunch)]
    if fixed.device is not HOST or None in heads:
        rest = functools.partial(runner.launch, scalars)
        row = flatten(_Recording, hazards=len(runner.hazards), launch=id(rest)) + hazards
        return struct.pack(f"={len(row)}q", *row), rest, plain
    checks = [
        (each.slot, functools.partial(each.check, *own))
        for each, own in steps
        if isinstance(each, LabelCheck)
    ]
    constructors = [make(spec) for spec in runner.missing if (make := spec.library.constructor)]
    setting = next((each.code.setting for each in launches if each.job.threads > 1), None)
    row = flatten(
        _Recording,
        hazards=len(runner.hazards),
        checks=len(checks),
        constructors=len(constructors),
        written=len(fixed.written),
        steps=len(launches),
        results=len(fixed.results),
        is_tuple=fixed.is_tuple,
        setting=id(setting) if setting else 0,
    )
    row += hazards
    row += [word for slot, check in checks for word in (slot, id(check))]
    row += map(id, constructors)
    row += [word for slot, written in fixed.written for word in (slot, id(written))]
    for launch, head in zip(launches, filter(None, heads), strict=True):
        row += launch.code.launcher.address, id(head), len(head)
    row += fixed.results
    return struct.pack(f"={len(row)}q", *row), runner, heads, checks, constructors, setting, plain


def _give_up(f: Function) -> None:
    """Return None, or pass on the exception that Python code has raised."""
    with f.when(f.call("PyErr_Occurred")):
        f.leave()
    f.leave(_owned(f, id(None)))


def _owned(f: Function, thing: Word | int) -> Word | int:
    f.call("Py_IncRef", thing, returns="void")
    return thing


def _drop(f: Function, *things: Word) -> None:
    for thing in things:
        f.call("Py_DecRef", thing, returns="void")


def _find(f: Function, is_vouched_for: bool = False) -> tuple[Record, Word]:
    """Fingerprint the arguments of a built-in function, but for the stream and the descriptor."""
    found = Record(Found, f.stack(ctypes.sizeof(Found)))
    found.set(is_vouched_for=int(is_vouched_for))
    key = f.call("fingerprint", found.address, f.parameters[1] + 16, f.parameters[2] - 2)
    _drop(f, found.held)
    with f.when(key.equals(0)):
        _give_up(f)
    return found, key


def _key() -> Function:
    f = Function("key", 3)
    f.leave(_find(f)[1])
    return f


def _repeat(name: str, is_vouched_for: bool) -> Function:
    """``Replays.run``. It is a built-in function whose ``self`` is the dict of recordings."""
    f = Function(name, 3)
    found, key = _find(f, is_vouched_for)
    entry = f.call("PyDict_GetItem", f.parameters[0], key)
    _drop(f, key)
    with f.when(entry.differs(0) & entry.differs(id(None))):
        _owned(f, entry)  # another thread may evict it while the kernels run
        recording = Record(
            _Recording, f.call("PyBytes_AsString", f.call("PyTuple_GetItem", entry, 0))
        )
        given = found.count
        result = f.call("follow", recording.address, found.address, f.parameters[1])
        with f.loop(given, found.count) as slot:
            _drop(f, found.arrays[slot])
        _drop(f, entry)
        with f.when(result):
            f.leave(result)
    _give_up(f)
    return f


def _follow() -> Function:
    """Check overlaps, allocate and launch. Gives the result, or 0. ``Found`` gains new arrays."""
    f = Function("follow", 3)
    recording, found = Record(_Recording, f.parameters[0]), Record(Found, f.parameters[1])
    hazards = recording.address + ctypes.sizeof(_Recording)
    checks = hazards + recording.hazards * ctypes.sizeof(_HazardFields)
    constructors = checks + recording.checks * ctypes.sizeof(_PythonCall)
    written = constructors + recording.constructors * 8
    steps = written + recording.written * ctypes.sizeof(_PythonCall)
    results = steps + recording.steps * ctypes.sizeof(_KernelCall)

    def needed(value: Word) -> Word:
        with f.when(value.equals(0)):
            f.leave()
        return value

    with records(_HazardFields, hazards, 0, recording.hazards) as (_, hazard):
        distance = found.addresses[hazard.out] - found.addresses[hazard.other]
        in_place = hazard.may_coincide & distance.equals(0)
        needed((hazard.low >= distance) | (distance >= hazard.high) | in_place)
    with f.when(recording.launch):
        f.leave(_launch_in_python(f, recording.launch, found, f.parameters[2]))
    with records(_PythonCall, checks, 0, recording.checks) as (_, check):
        address = needed(f.call("PyLong_FromSize_t", found.addresses[check.slot]))
        verdict = f.call("PyObject_CallOneArg", check.function, address)
        _drop(f, address, verdict)
        needed(verdict)
    with f.loop(0, recording.constructors) as n:
        slot = found.count
        found.arrays[slot] = needed(f.call("PyObject_CallNoArgs", constructors[n]))
        found.set(count=slot + 1)
        found.addresses[slot] = needed(f.call("address", found.arrays[slot]))
    with records(_PythonCall, written, 0, recording.written) as (_, out):
        _drop(f, needed(f.call("PyObject_CallOneArg", out.function, found.arrays[out.slot])))
    settings = Record(threads.Settings, f.address_of(threads.SETTINGS))
    limit = f.variable(settings.limit)
    with f.when(recording.setting.differs(0) & settings.chosen.equals(0)):  # as in `threads.limit`
        answer = needed(f.call("PyObject_CallNoArgs", recording.setting))
        limit.set(f.least(f.call("PyLong_AsSsize_t", answer), threads.MOST))
        _drop(f, answer)
    with records(_KernelCall, steps, 0, recording.steps) as (_, step):
        call = f.stack(step.head_size + found.count * 8)
        f.call("memcpy", call, f.call("PyBytes_AsString", step.head), step.head_size)
        f.call("memcpy", call + step.head_size, found.addresses, found.count * 8)
        thread = f.call("PyEval_SaveThread")
        f.call(step.run, call, limit.get(), 0, 0)
        f.call("PyEval_RestoreThread", thread, returns="void")
    with f.when(recording.is_tuple.equals(0)):
        f.leave(_owned(f, found.arrays[results[0]]))
    several = needed(f.call("PyTuple_New", recording.results))
    with f.loop(0, recording.results) as n:
        f.call_int("PyTuple_SetItem", several, n, _owned(f, found.arrays[results[n]]))
    f.leave(several)
    return f


def _launch_in_python(f: Function, launch: Word, found: Record, options: Word) -> Word:
    """Call ``launch(addresses, arrays, stream, descriptor)``. ``options`` has the last two."""
    addresses, arrays = (f.call("PyList_New", 0) for _ in range(2))
    arguments, result = f.stack(32), f.variable(0)
    with f.when(addresses.differs(0) & arrays.differs(0)):
        with f.loop(0, found.count) as slot:
            address = f.call("PyLong_FromSize_t", found.addresses[slot])
            f.call_int("PyList_Append", addresses, address)
            f.call_int("PyList_Append", arrays, found.arrays[slot])
            _drop(f, address)
        for n, argument in enumerate((addresses, arrays, options[0], options[1])):
            arguments[n] = argument
        with f.when(f.call("PyErr_Occurred").equals(0)):
            result.set(f.call("PyObject_Vectorcall", launch, arguments, 4, 0))
    _drop(f, addresses, arrays)
    return result.get()


class _Method(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *words("address flags doc"))


class Replayer(NamedTuple):
    #: Takes what ``Replays.run`` does, and gives the fingerprint or None.
    key: Callable[..., bytes | None]
    #: Each gives a function that follows these recordings: ``Replays.run`` and ``run_plain``.
    player: Callable[[Mapping[bytes, object]], Callable[..., object]]
    plain_player: Callable[[Mapping[bytes, object]], Callable[..., object]]


@built_once(None)
def compiled() -> Replayer | None:
    """None with a NumPy that has another ABI, or in a GPU's process that cannot run CPU code."""
    try:
        BACKEND.check()
    except BackendUnavailableError:
        return None
    if not fingerprint.can_read_numpy():
        return None
    target = jit.host()
    parts = [
        *fingerprint.definitions(),
        _key(),
        _repeat("repeat", False),
        _repeat("repeat_plain", True),
        _follow(),
        _DECLARATIONS,
        target.attributes,
    ]
    image = jit.compile_object("\n".join(map(str, parts)), target, optimise=True)
    code = permanent(jit.Code(image, "key", "repeat", "repeat_plain"))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))

    def built_in(name: str) -> Callable[[object], Callable[..., bytes | None]]:
        # A built-in function reads its definition even while it is freed, which may be during exit.
        method = permanent(_Method(name.encode(), code.addresses[name], _METH_FASTCALL))
        return lambda own: new(ctypes.addressof(method), own, None)

    return Replayer(built_in("key")(None), built_in("repeat"), built_in("repeat_plain"))
