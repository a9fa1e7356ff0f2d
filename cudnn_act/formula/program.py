"""Lowering: from a graph to the straight-line program that a backend prints."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
import struct
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudnn_act.formula.graph import Graph, Leaf, Value, across_of, ancestry, real
from cudnn_act.formula.nodes import Collective, Const, Input, Number, Transparent
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import COLLECTIVES, Kind, meaning

_FLOPS = {
    **dict.fromkeys(
        ("add", "sub", "mul", "div", "reciprocal", "quotient", "sqrt", "root", "abs"), 1
    ),
    **dict.fromkeys(("neg", "floor", "ceil", "rint", "at_least", "at_most"), 1),
    **dict.fromkeys(("lt", "le", "eq", "ne", *COLLECTIVES), 1),
    "fma": 2,
}
#: The instructions that compute nothing.
SOURCES = ("input", "uniform", "const")


class Instruction(NamedTuple):
    """A primitive applied to earlier instructions, or one of three sources.

    ``input`` and ``uniform`` read the operand or scalar numbered ``attr``; ``const`` has its
    encoding in ``attr``. One of the ``COLLECTIVES`` has its leaf there, until it is planned.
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

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.instructions, self.outputs))

    @functools.cached_property
    def is_rowwise(self) -> bool:
        """Whether it reduces or rotates. A backend does that along a layout's last axis."""
        return any(step.op in COLLECTIVES for step in self.instructions)

    @functools.cached_property
    def flops(self) -> int:
        steps = self.instructions
        always = (
            op.startswith("library") and steps[args[0]].op == "const" for op, _, args, _ in steps
        )
        return sum(_FLOPS.get(step.op, 0) for step in steps) + 40 * sum(always)


class Scalars:
    """The part of a graph that depends on numbers alone, evaluated on the host once per call."""

    def __init__(self, graph: Graph, wanted: Sequence[Value]) -> None:
        self._precision = precision = graph.precision
        nodes = ancestry([*wanted, *(check.value for check in graph.checks)], lowered=True)
        constants = {node.index: node.op.value for node in nodes if isinstance(node.op, Const)}
        numbers = {node.index: node.op.slot for node in nodes if isinstance(node.op, Number)}
        # The values are kept in one list: constants, numbers, and then the result of each step.
        place = {index: n for n, index in enumerate(constants | numbers)}
        self._constants, self._numbers = list(constants.values()), list(numbers.values())
        self._steps: list[
            tuple[Callable[..., float], Callable[[list[float]], Iterable[float]]]
        ] = []
        for node in nodes:
            if isinstance(node.op, Transparent):
                place[node.index] = place[node.args[0].index]
            elif isinstance(node.op, str):
                place[node.index] = len(constants) + len(numbers) + len(self._steps)
                first, *rest = (place[arg.index] for arg in node.args)
                pick = operator.itemgetter(first if rest else slice(first, first + 1), *rest)
                self._steps.append((meaning(node.op, precision), pick))
        self._checks = [(place[check.value.index], check) for check in graph.checks]
        self._wanted = [(place[node.index], node.kind is Kind.REAL) for node in wanted]
        self._pack = struct.Struct(f"={len(wanted)}{'I' if precision.width == 32 else 'Q'}").pack
        self._appended = b""

    def followed_by(self, constants: Sequence[float]) -> Scalars:
        """The same, with these as further uniforms."""
        extended, size = copy.copy(self), self._precision.width // 8
        encodings = map(self._precision.to_bits, constants)
        extended._appended += b"".join(bits.to_bytes(size, sys.byteorder) for bits in encodings)
        return extended

    def pack(self, numbers: Sequence[float]) -> bytes:
        """Validate a call's numbers and return the kernel's scalar arguments."""
        precision = self._precision
        known = self._constants + [precision.round(numbers[slot]) for slot in self._numbers]
        for function, pick in self._steps:
            known.append(function(*pick(known)))
        for place, (value, accepts, complaint) in self._checks:
            if not accepts(rounded := known[place]):
                given = numbers[value.op.slot] if isinstance(value.op, Number) else rounded
                note = f", which is {rounded} in {precision.name}" * (abs(given - rounded) > 0)
                raise ValueError(f"{complaint}, got {given}{note}")
        encode = precision.to_bits
        words = [encode(known[n]) if is_real else known[n] for n, is_real in self._wanted]
        return self._pack(*words) + self._appended


class Lowered(NamedTuple):
    """A program, the leaf behind each of its inputs, and the source of its uniforms."""

    program: Program
    leaves: tuple[int, ...]
    scalars: Scalars


def lower(graph: Graph, results: Sequence[Value]) -> Lowered:
    """Aliases hide that two nodes are equal, so equal instructions are shared here once more."""
    instructions: dict[Instruction, int] = {}
    leaves: list[int] = []
    uniforms: list[Value] = []
    position: dict[int, int] = {}

    def emit(node: Value, op: str, args: tuple[int, ...] = (), attr: int = 0) -> None:
        instruction = Instruction(op, node.kind, args, attr)
        position[node.index] = instructions.setdefault(instruction, len(instructions))

    def use(node: Value) -> int:
        while isinstance(node.op, Transparent):
            node = node.args[0]
        if node.index not in position:
            if isinstance(node.op, Const):
                emit(node, "const", attr=_encode(node.kind, node.op.value, graph.precision))
            else:
                emit(node, "uniform", attr=len(uniforms))
                uniforms.append(node)
        return position[node.index]

    for node in ancestry(results, lowered=True):
        if isinstance(node.op, Input):
            emit(node, "input", attr=len(leaves))
            leaves.append(node.op.leaf)
        elif isinstance(node.op, Collective) and (across := across_of(node)):
            emit(node, across.kind, (use(node.args[0]),), node.op.leaf)
        elif node.leaves and not isinstance(node.op, Transparent):
            emit(node, str(node.op), tuple(map(use, node.args)))  # no backend gets an `Opaque`
    outputs = tuple(map(use, results))
    program = Program(graph.precision, tuple(instructions), outputs, len(leaves), len(uniforms))
    return Lowered(program, tuple(leaves), Scalars(graph, uniforms))


def needed(
    steps: Sequence[Instruction], outputs: Iterable[int], given: Container[int]
) -> list[int]:
    """The positions that ``outputs`` depend on, looking no further than those ``given``."""
    found = set(outputs)
    for position in reversed(range(len(steps))):
        if position in found and position not in given:
            found.update(steps[position].args)
    return sorted(found)


def extract(
    program: Program, outputs: Sequence[int], given: Mapping[int, int]
) -> tuple[Program, tuple[int, ...]]:
    """The program for ``outputs`` that reads what is ``given``. Its uniforms are the original's.

    Each of its inputs comes with the number that ``given`` has for it, or else the original had.
    """
    moved: dict[int, int] = {}
    inputs: list[int] = []
    steps: list[Instruction] = []
    for position in needed(program.instructions, outputs, given):
        op, kind, args, attr = program.instructions[position]
        moved[position] = len(steps)
        if position in given or op == "input":
            steps.append(Instruction("input", kind, (), len(inputs)))
            inputs.append(given.get(position, attr))
        else:
            attr = 0 if op in COLLECTIVES else attr
            steps.append(Instruction(op, kind, tuple(moved[n] for n in args), attr))
    results = tuple(moved[n] for n in outputs)
    part = dataclasses.replace(
        program, instructions=tuple(steps), outputs=results, inputs=len(inputs)
    )
    return part, tuple(inputs)


@functools.lru_cache(maxsize=64)
def adding(precision: Precision, terms: int, outputs: int = 1, kind: Kind = Kind.REAL) -> Lowered:
    """Each output is the sum of ``terms`` inputs of its own. With one term, this is a copy."""
    graph = Graph(precision)
    with graph.recording():
        inputs = [graph.read(Leaf(n, ""), kind) for n in range(terms * outputs)]
        groups = (inputs[n * terms : (n + 1) * terms] or [real(0)] for n in range(outputs))
        return lower(graph, [sum(rest, first) for first, *rest in groups])


@functools.lru_cache(maxsize=256)
def blended(program: Program, outputs: tuple[int, ...], reads: bool) -> Program:
    """``program`` with ``a * value + b * old`` for each of ``outputs``.

    ``a`` and ``b`` are two more uniforms. If it ``reads``, each ``old`` is one more input.
    """
    instructions, results = list(program.instructions), list(program.outputs)

    def emit(op: str, *args: int, attr: int = 0) -> int:
        instructions.append(Instruction(op, Kind.REAL, args, attr))
        return len(instructions) - 1

    a, b = (emit("uniform", attr=program.uniforms + n) for n in range(2))
    for n, output in enumerate(outputs):
        results[output] = emit("mul", a, results[output])
        if reads:
            old = emit("input", attr=program.inputs + n)
            results[output] = emit("fma", b, old, results[output])
    inputs, uniforms = program.inputs + reads * len(outputs), program.uniforms + 2
    return Program(program.precision, tuple(instructions), tuple(results), inputs, uniforms)


def _encode(kind: Kind, value: float, precision: Precision) -> int:
    return precision.to_bits(value) if kind is Kind.REAL else int(value)
