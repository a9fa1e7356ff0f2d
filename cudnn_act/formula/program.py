"""Lowering: from a graph to the straight-line program that a backend prints."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cudnn_act.formula.graph import Graph, Value, ancestry
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import LIBRARY_CALLS, Kind, evaluate

_FLOPS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "reciprocal", "quotient", "sqrt", "abs"), 1),
    **dict.fromkeys(("neg", "floor", "ceil", "rint", "at_least", "at_most"), 1),
    **dict.fromkeys(("lt", "le", "eq", "ne"), 1),
    **dict.fromkeys(LIBRARY_CALLS, 40),
    "fma": 2,
}


class Instruction(NamedTuple):
    """A primitive applied to earlier instructions, or one of three sources.

    ``input`` and ``uniform`` read the operand or scalar numbered ``attr``; ``const`` has its
    encoding in ``attr``.
    """

    op: str
    kind: Kind
    args: tuple[int, ...] = ()
    attr: int = 0


@dataclass(frozen=True)
class Program:
    """What to compute for one element. Equal programs share their compiled kernels."""

    precision: Precision
    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    inputs: int
    uniforms: int

    @property
    def flops(self) -> int:
        return sum(_FLOPS.get(instruction.op, 0) for instruction in self.instructions)


class Scalars:
    """The part of a graph that depends on numbers alone, evaluated on the host once per call."""

    def __init__(self, graph: Graph, wanted: Sequence[Value]) -> None:
        self._precision = graph.precision
        self._wanted = wanted
        self._checks = tuple(graph.checks)
        self._nodes = ancestry([*wanted, *(check.value for check in self._checks)])

    def pack(self, numbers: Sequence[float]) -> bytes:
        """Validate a call's numbers and return the kernel's scalar arguments."""
        precision = self._precision
        known: dict[int, Any] = {}
        for node in self._nodes:
            if node.op == "const":
                known[node.index] = node.attr
            elif node.op == "number":
                known[node.index] = precision.round(numbers[node.attr])
            else:
                args = [known[arg.index] for arg in node.args]
                known[node.index] = evaluate(node.op, args, precision)
        for value, accepts, complaint in self._checks:
            rounded = known[value.index]
            if not accepts(rounded):
                given = numbers[value.attr] if value.op == "number" else rounded
                note = (
                    f", which is {rounded} in {precision.name}" if abs(given - rounded) > 0 else ""
                )
                raise ValueError(f"{complaint}, got {given}{note}")
        return b"".join(
            _encode(node.kind, known[node.index], precision).to_bytes(
                precision.width // 8, sys.byteorder
            )
            for node in self._wanted
        )


class Lowered(NamedTuple):
    """A program, the leaf behind each of its inputs, and the source of its uniforms."""

    program: Program
    leaves: tuple[int, ...]
    scalars: Scalars


def lower(graph: Graph, results: Sequence[Value]) -> Lowered:
    instructions: list[Instruction] = []
    leaves: list[int] = []
    uniforms: list[Value] = []
    position: dict[int, int] = {}

    def emit(node: Value, op: str, args: tuple[int, ...] = (), attr: int = 0) -> None:
        position[node.index] = len(instructions)
        instructions.append(Instruction(op, node.kind, args, attr))

    def use(node: Value) -> int:
        if node.index not in position:
            if node.op == "const":
                emit(node, "const", attr=_encode(node.kind, node.attr, graph.precision))
            else:
                emit(node, "uniform", attr=len(uniforms))
                uniforms.append(node)
        return position[node.index]

    for node in ancestry(results, lowered=True):
        if node.op == "input":
            emit(node, "input", attr=len(leaves))
            leaves.append(node.attr)
        elif node.op == "call":
            position[node.index] = use(node.args[0])
        elif node.leaves:
            emit(node, node.op, tuple(map(use, node.args)))
    outputs = tuple(map(use, results))
    program = Program(graph.precision, tuple(instructions), outputs, len(leaves), len(uniforms))
    return Lowered(program, tuple(leaves), Scalars(graph, uniforms))


def _encode(kind: Kind, value: Any, precision: Precision) -> int:
    return precision.to_bits(value) if kind is Kind.REAL else int(value)
