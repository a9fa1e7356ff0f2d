"""Writing out the reductions over a very short axis, which leaves an elementwise program."""

from __future__ import annotations

import dataclasses
import functools

from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Instruction, Program


@functools.lru_cache(maxsize=256)
def unrolled(program: Program, copies: tuple[int, ...], length: int) -> Program:
    """``program``, with its instructions repeated for each of ``length`` places along the axis.

    ``copies`` has ``length`` for each input and output that varies along it, and else 1. The new
    program has that many in its place, one after another.
    """
    positions: dict[Instruction, int] = {}

    def emit(op: str, kind: Kind, *args: int, attr: int = 0) -> int:
        return positions.setdefault(Instruction(op, kind, args, attr), len(positions))

    def combined(op: str, a: int, b: int) -> int:
        if op == "sum":
            return emit("add", Kind.REAL, a, b)
        wins = emit("or", Kind.TRUTH, emit("lt", Kind.TRUTH, b, a), emit("ne", Kind.TRUTH, a, a))
        return emit("select", Kind.REAL, wins, a, b)

    values: list[list[int]] = []
    for op, kind, args, attr in program.instructions:
        if op == "input":
            first = sum(copies[:attr])
            values.append([emit(op, kind, attr=first + n % copies[attr]) for n in range(length)])
        elif op in ("sum", "max"):
            values.append(
                [functools.reduce(functools.partial(combined, op), values[args[0]])] * length
            )
        else:
            values.append(
                [emit(op, kind, *(values[a][n] for a in args), attr=attr) for n in range(length)]
            )
    pairs = zip(program.outputs, copies[program.inputs :], strict=True)
    return dataclasses.replace(
        program,
        instructions=tuple(positions),
        outputs=tuple(each for output, count in pairs for each in values[output][:count]),
        inputs=sum(copies[: program.inputs]),
    )
