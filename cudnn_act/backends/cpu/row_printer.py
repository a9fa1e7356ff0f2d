"""What the functions of a row kernel share: their parameters, and loads and stores of vectors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from cudnn_act.backends.base import Task
from cudnn_act.backends.cpu.builder import Function, Operand, Record, Word
from cudnn_act.backends.cpu.instructions import Evaluator
from cudnn_act.backends.cpu.jit import Target
from cudnn_act.backends.cpu.job import Job
from cudnn_act.backends.cpu.row_job import MOST_ROWS_IN_A_TILE, Rows
from cudnn_act.backends.cpu.vectors import Vector
from cudnn_act.formula.phases import Schedule, schedule
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Program
from cudnn_act.support.dtypes import DType

#: Carried values only take room in a cache, so there can be more of them than on a GPU.
_MOST_CARRIED = 4
#: A longer step has enough independent work in one vector, and takes long to compile.
MOST_CHAINED = 400
_MANGLED = {"float": "f32", "double": "f64"}


class RowSignature(NamedTuple):
    """All that a row kernel depends on."""

    program: Program
    dtypes: tuple[DType, ...]
    per_row: tuple[bool, ...]
    #: The operands that differ from row to row, and so come from memory and not from a cache.
    streamed: frozenset[int]
    sums: int
    target: Target

    @classmethod
    def of(cls, task: Task, target: Target) -> RowSignature:
        layout = task.layout
        dtypes = tuple(operand.dtype for operand in layout.operands)
        moving = (n for n, o in enumerate(layout.inputs + layout.outputs) if all(o.strides[-2:]))
        return cls(task.program, dtypes, task.per_row, frozenset(moving), len(layout.sums), target)

    @property
    def schedule(self) -> Schedule:
        return schedule(self.program, self.per_row, _MOST_CARRIED)

    @property
    def chains(self) -> int:
        """The most vectors that are in flight together."""
        return 4


class Tile:
    """The parameters of a step's function: the job, a thread's scratch, and the tile's rows.

    ``places`` has each operand's address in the first row, and then each one's step to the next.
    """

    def __init__(self, f: Function, signature: RowSignature) -> None:
        call, self.scratch, places, self.count = f.parameters
        self.job = Record(Rows, call[0] + ctypes.sizeof(Job))
        self._word, count = signature.program.precision.width // 8, len(signature.dtypes)
        self._operands = [(places[n], places[count + n]) for n in range(count)]
        f.emit(f"%uniforms = inttoptr i64 {call + 8} to ptr")

    def row(self, operand: int, row: Operand, further: int = 0) -> Word:
        first, step = self._operands[operand]
        return first + step * row + step * further

    def statistic(self, number: int, row: Word) -> Word:
        return self.scratch + (row + number * MOST_ROWS_IN_A_TILE) * self._word


class RowPrinter(Evaluator):
    def __init__(self, signature: RowSignature) -> None:
        super().__init__(signature.target, signature.program.precision.width)
        self._signature, self._schedule = signature, signature.schedule
        self._word = self._width // 8
        self._functions: list[Function] = []

    def _start(self, name: str, parameters: int) -> Function:
        self._functions.append(f := Function(name, parameters))
        self._lines = f.lines
        return f

    def _scalar(self, address: Word, element: str) -> Vector:
        return self._broadcast(element, address.load(element))

    def _store_first(self, value: Vector, address: Word) -> None:
        address.store(self._name(f"extractelement {value}, i64 0"), value.element)

    def _as_kind(self, load: Callable[[Word, str], Vector], address: Word, kind: Kind) -> Vector:
        """Load from the statistics, which hold a condition as 0 or not 0."""
        value = load(address, self._real if kind is Kind.REAL else self._bits)
        return self._binary("icmp ne", value, 0) if kind is Kind.TRUTH else value

    def _load(self, address: Word, element: str, mask: Vector | None = None) -> Vector:
        type = f"<{self._lanes} x {element}>"
        if mask is None:
            return Vector(element, str(address.load(type)), self._lanes)
        name = f"@llvm.masked.load.v{self._lanes}{_MANGLED.get(element, element)}.p0"
        self._globals[name] = f"declare {type} {name}(ptr, i32, {mask.type}, {type})"
        call = f"call {type} {name}({address.pointer}, i32 1, {mask}, {type} zeroinitializer)"
        return self._emit(element, call)

    def _store(self, value: Vector, address: Word, mask: Vector | None = None) -> None:
        if mask is None:
            return address.store(value.name, value.type)
        name = f"@llvm.masked.store.v{self._lanes}{_MANGLED.get(value.element, value.element)}.p0"
        self._globals[name] = f"declare void {name}({value.type}, ptr, i32, {mask.type})"
        return self._lines.append(f"call void {name}({value}, {address.pointer}, i32 1, {mask})")


def kinds(program: Program) -> dict[int, Kind]:
    """Those of a program's inputs."""
    return {attr: kind for op, kind, _, attr in program.instructions if op == "input"}
