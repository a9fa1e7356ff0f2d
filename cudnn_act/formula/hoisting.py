"""Taking out of a program the work that depends on broadcast inputs alone.

Batch norm's square root is the same for a whole channel. It goes to a small program of its own,
which runs once per distinct value. The instructions stay the same, and so do the bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable
from typing import NamedTuple

from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import SOURCES, Program, extract, needed

#: A pass of its own costs a launch, so it has to save one of these or as many other instructions.
_SLOW, _ENOUGH = {"div", "sqrt", "root", "reciprocal", "quotient"}, 6


class Part(NamedTuple):
    """A program, and for each of its inputs the number that the original gave it.

    The outputs of the earlier parts are numbered after the original's inputs, in order.
    """

    program: Program
    inputs: tuple[int, ...]
    #: The axes along which it varies, as a bit mask.
    axes: int


@functools.lru_cache(maxsize=1024)
def hoist(program: Program, axes: tuple[int, ...], every: int) -> tuple[Part, ...]:
    """The parts to run, the main one last. ``axes`` has those of each input, out of ``every``."""
    steps = program.instructions
    varies: list[int | None] = []  # None where nothing depends on an array
    for op, _, args, attr in steps:
        masks = [axes[attr]] if op == "input" else [m for n in args if (m := varies[n]) is not None]
        varies.append(functools.reduce(operator.or_, masks) if masks else None)

    # Where the main program meets a smaller float, that is a candidate.
    edge: dict[int, list[int]] = {}
    for position in needed(
        steps,
        program.outputs,
        {n: 0 for n, mask in enumerate(varies) if mask != every and steps[n].kind is Kind.REAL},
    ):
        mask, (op, kind, *_) = varies[position], steps[position]
        if mask not in (None, every) and kind is Kind.REAL and op not in SOURCES:
            edge.setdefault(mask or 0, []).append(position)

    parts: list[Part] = []
    taken: dict[int, int] = {}
    for mask, outputs in edge.items():
        if is_costly(program, outputs, ()):
            parts.append(Part(*extract(program, outputs, {}), mask))
            taken |= {
                position: program.inputs + n for n, position in enumerate(outputs, len(taken))
            }
    if not parts:
        return (Part(program, tuple(range(program.inputs)), every),)
    return (*parts, Part(*extract(program, program.outputs, taken), every))


def is_costly(program: Program, outputs: Iterable[int], given: Container[int]) -> bool:
    """Whether computing ``outputs`` from what is ``given`` takes longer than reading them would."""
    steps = program.instructions
    found = (steps[n].op for n in needed(steps, outputs, given) if n not in given)
    work = [op for op in found if op not in SOURCES]
    return len(work) >= _ENOUGH or any(op in _SLOW or op.startswith("library") for op in work)
