"""Just enough structure over LLVM's text form to write the runtime with loops and variables.

Every value is a 64-bit word, addresses included.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

WordLike: TypeAlias = "Word | int"
T = TypeVar("T")


def _arithmetic(opcode: str) -> Callable[[Word, WordLike], Word]:
    return lambda self, other: self.function.value(f"{opcode} i64 {self}, {other}")


def _comparison(predicate: str) -> Callable[[Word, WordLike], Word]:
    def compare(self: Word, other: WordLike) -> Word:
        bit = self.function.value(f"icmp {predicate} i64 {self}, {other}")
        return self.function.value(f"zext i1 {bit} to i64")

    return compare


class Word:
    def __init__(self, function: Function, name: str) -> None:
        self.function = function
        self._name = name

    def __str__(self) -> str:
        return self._name

    __add__, __sub__, __mul__ = _arithmetic("add"), _arithmetic("sub"), _arithmetic("mul")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__ = _arithmetic("and"), _arithmetic("or")
    __lt__, __ge__, __gt__ = _comparison("slt"), _comparison("sge"), _comparison("sgt")
    equals, differs = _comparison("eq"), _comparison("ne")

    @property
    def pointer(self) -> str:
        return f"ptr {self.function.value(f'inttoptr i64 {self} to ptr')}"

    def load(self, type: str = "i64") -> Word:
        return self.function.value(f"load {type}, {self.pointer}, align 1")

    def store(self, value: object, type: str = "i64") -> None:
        self.function.emit(f"store {type} {value}, {self.pointer}, align 1")

    def atomic(self, operation: str, value: WordLike) -> Word:
        """Change the word at this address in one ordered step, and give what it held before."""
        return self.function.value(f"atomicrmw {operation} {self.pointer}, i64 {value} acq_rel")

    def peek(self) -> Word:
        """Load a word that other threads change."""
        return self.function.value(f"load atomic i64, {self.pointer} monotonic, align 8")

    def __getitem__(self, index: WordLike) -> Word:
        """The word at ``index`` of the array at this address."""
        return (self + index * 8).load()

    def __setitem__(self, index: WordLike, value: WordLike) -> None:
        (self + index * 8).store(value)


def words(names: str) -> tuple[tuple[str, Any], ...]:
    """Fields for a ctypes structure."""
    return tuple((name, ctypes.c_int64) for name in names.split())


def flatten(layout: type[ctypes.Structure], **fields: int | list[int]) -> list[int]:
    """The words of a structure of words. A field that is left out is 0."""
    values = [fields.pop(name, 0) for name, *_ in layout._fields_]
    row = [word for value in values for word in (value if isinstance(value, list) else [value])]
    assert not fields
    assert len(row) * 8 == ctypes.sizeof(layout)
    return row


def permanent(data: T) -> T:
    """Never free ``data``: a daemon thread may still be in compiled code while Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(data))
    return data


class Record:
    """A ctypes structure of integers, at an address. An array field gives its own address."""

    def __init__(self, layout: type[ctypes.Structure], address: Word) -> None:
        self._layout = layout
        self.address = address

    def at(self, name: str) -> Word:
        """The address of a field."""
        offset: int = getattr(self._layout, name).offset
        return self.address + offset

    def set(self, **fields: WordLike) -> None:
        for name, value in fields.items():
            self.at(name).store(value)

    def __getattr__(self, name: str) -> Word:
        field, at = getattr(self._layout, name), self.at(name)
        if field.size in (1, 4):
            kind = f"i{8 * field.size}"
            return at.function.value(f"zext {kind} {at.load(kind)} to i64")
        return at.load() if field.size == 8 else at


@contextlib.contextmanager
def records(
    layout: type[ctypes.Structure], table: Word, start: WordLike, stop: WordLike
) -> Iterator[tuple[Word, Record]]:
    """A loop over part of a table, with each entry's index."""
    with table.function.loop(start, stop) as n:
        yield n, Record(layout, table + n * ctypes.sizeof(layout))


class Variable:
    def __init__(self, function: Function, initial: object, type: str) -> None:
        self._function = function
        self._type = type
        self._slot = function.allocate(type)
        self.set(initial)

    def get(self) -> Word:
        return self._function.value(f"load {self._type}, ptr {self._slot}")

    def set(self, value: object) -> None:
        self._function.emit(f"store {self._type} {value}, ptr {self._slot}")


class Function:
    """A function of words. It returns 0 unless it leaves with something else."""

    def __init__(self, name: str, parameters: int) -> None:
        self.name = name
        self.parameters = [Word(self, f"%p{n}") for n in range(parameters)]
        self._slots: list[str] = []
        self.lines: list[str] = []

    def __str__(self) -> str:
        head = f"define i64 @{self.name}({', '.join(f'i64 {p}' for p in self.parameters)}) #0 {{"
        return "\n  ".join([head, *self._slots, *self.lines, "ret i64 0"]) + "\n}"

    def emit(self, line: str) -> None:
        self.lines.append(line)

    def value(self, expression: str) -> Word:
        name = f"%w{len(self.lines)}"
        self.emit(f"{name} = {expression}")
        return Word(self, name)

    def allocate(self, type: str) -> str:
        self._slots.append(f"%s{len(self._slots)} = alloca {type}")
        return f"%s{len(self._slots) - 1}"

    def variable(self, initial: object, type: str = "i64") -> Variable:
        return Variable(self, initial, type)

    def stack(self, size: WordLike) -> Word:
        """``size`` bytes that last until the function returns."""
        return self.value(f"ptrtoint ptr {self.value(f'alloca i8, i64 {size}, align 64')} to i64")

    def call(self, callee: str | Word, *args: WordLike, returns: str = "i64") -> Word:
        target = f"@{callee}" if isinstance(callee, str) else callee.pointer.removeprefix("ptr ")
        text = f"call {returns} {target}({', '.join(f'i64 {arg}' for arg in args)})"
        if returns != "void":
            return self.value(text)
        self.emit(text)
        return Word(self, "poison")

    def call_int(self, callee: str | Word, *args: WordLike) -> Word:
        """Call a C function that returns an ``int``."""
        return self.value(f"sext i32 {self.call(callee, *args, returns='i32')} to i64")

    def address_of(self, thing: Any) -> Word:
        """That of a function, given its name, or of a permanent ctypes object."""
        if isinstance(thing, str):
            return self.value(f"ptrtoint ptr @{thing} to i64")
        return Word(self, str(ctypes.addressof(thing)))

    def choose(self, condition: Word, a: WordLike, b: WordLike) -> Word:
        return self.value(f"select i1 {self._bit(condition)}, i64 {a}, i64 {b}")

    def least(self, a: Word, b: WordLike) -> Word:
        return self.choose(a < b, a, b)

    def leave(self, result: WordLike = 0) -> None:
        self.emit(f"ret i64 {result}")
        self.emit(f"dead{len(self.lines)}:")

    def _bit(self, condition: Word) -> Word:
        return self.value(f"icmp ne i64 {condition}, 0")

    @contextlib.contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        n = len(self.lines)
        self.emit(f"br i1 {self._bit(condition)}, label %then{n}, label %end{n}\nthen{n}:")
        yield
        self.emit(f"br label %end{n}\nend{n}:")

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Word]) -> Iterator[None]:
        n = len(self.lines)
        self.emit(f"br label %test{n}\ntest{n}:")
        self.emit(f"br i1 {self._bit(condition())}, label %body{n}, label %done{n}\nbody{n}:")
        yield
        self.emit(f"br label %test{n}\ndone{n}:")

    @contextlib.contextmanager
    def loop(self, start: WordLike, stop: WordLike, step: int = 1) -> Iterator[Word]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)
