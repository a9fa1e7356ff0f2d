"""Cutting a program that reduces or rotates rows into the steps of one kernel.

A *phase* is one sweep over a row, and ends in the reductions that the next phase needs. Between
phases comes the work on *statistics*, the values of which a row has only one. A costly value that
two phases need is *carried* from one to the other, and a cheap one is computed again.

Every backend adds up a row in the same order, which depends on its length alone:

1. The row is cut into segments of ``SEGMENT`` elements. Element ``i`` of a segment is added to
   accumulator ``i % ACCUMULATORS``, in ascending order.
2. The accumulators are folded: the upper half is added to the lower half, until one is left.
3. The totals of the segments in each block of ``ROW_BLOCK`` elements are folded in the same way.
4. If there are several blocks, their totals are added up as a row of their own.

What is missing from a short row counts as -0, which changes no sum.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from cudnn_act.formula.hoisting import is_costly
from cudnn_act.formula.primitives import COLLECTIVES, REDUCTIONS, ROTATIONS, Kind
from cudnn_act.formula.program import SOURCES, Program, extract, needed

#: Eight GPU threads with 16 bytes each, or eight AVX2 vectors.
ACCUMULATORS = 64
SEGMENT = 4 * ACCUMULATORS
ROW_BLOCK = ACCUMULATORS * SEGMENT
#: OpenCL guarantees 32 KiB of local memory. Half is for a kernel's rotated rows, if it has any.
_LOCAL_BYTES, ROTATED_BYTES = 31 << 10, 16 << 10
#: A reduction takes this many values of the rest; see rows.cl. On CUDA it takes fewer.
_PER_REDUCTION = 5 * ACCUMULATORS
_MOST_ROTATIONS = 8


def fits_one_kernel(collectives: Sequence[str], width: int, word: int) -> bool:
    """Whether a kernel has the shared memory for these, on rows of numbers of ``word`` bytes."""
    rotations = sum(op in ROTATIONS for op in collectives)
    size = (len(collectives) - rotations) * _PER_REDUCTION * word + ROTATED_BYTES * (rotations > 0)
    can_rotate = rotations <= _MOST_ROTATIONS and rotations * width * word <= ROTATED_BYTES
    return can_rotate and size <= _LOCAL_BYTES


class Home(enum.Enum):
    """Where a step finds a value, or puts one."""

    OPERAND = enum.auto()
    STATISTIC = enum.auto()
    CARRIED = enum.auto()
    # The terms are reduced to a statistic.
    SUM = enum.auto()
    MAX = enum.auto()
    # The row is rotated, and then carried.
    ROTATE_HALVES = enum.auto()
    ROTATE_PAIRS = enum.auto()

    @property
    def reduces(self) -> bool:
        return self.name.lower() in REDUCTIONS

    @property
    def rotates(self) -> bool:
        return self.name.lower() in ROTATIONS


class Place(NamedTuple):
    home: Home
    #: Of the operand, of the statistic or of the carried value.
    number: int


class Step(NamedTuple):
    """A phase, or with ``per_row`` a program from statistics to statistics."""

    program: Program
    reads: tuple[Place, ...]
    #: Its reductions come first.
    writes: tuple[Place, ...]
    per_row: bool


class Schedule(NamedTuple):
    """Only the last phase writes operands. So a row is read whole before it is changed."""

    steps: tuple[Step, ...]
    statistics: int
    carried: int
    #: Each operand that has one value per row, with the statistic that it is loaded to first.
    loads: tuple[tuple[int, int], ...]
    #: Likewise those that are stored from a statistic last.
    stores: tuple[tuple[int, int], ...]

    @property
    def most_reductions(self) -> int:
        """In any one phase."""
        return max(sum(place.home.reduces for place in step.writes) for step in self.steps)


@functools.lru_cache(maxsize=512)
def schedule(program: Program, per_row: tuple[bool, ...], most_carried: int) -> Schedule:
    """``per_row`` says of each input, and then each output, whether it has one value per row.

    Rotated values are always carried, and of the others at most ``most_carried``.
    """
    return _Scheduler(program, per_row, most_carried).schedule()


def _heights(program: Program) -> dict[int, int]:
    """For each collective, the most collectives that follow it one after another.

    Each is done as late as that allows, so the first phases read as few arrays as they can.
    """
    steps = program.instructions
    heights = [0] * len(steps)
    for position, (op, _, args, _) in reversed(list(enumerate(steps))):
        for arg in args:
            heights[arg] = max(heights[arg], heights[position] + (op in COLLECTIVES))
    return {n: heights[n] for n, step in enumerate(steps) if step.op in COLLECTIVES}


class _Scheduler:
    def __init__(self, program: Program, per_row: tuple[bool, ...], most_carried: int) -> None:
        self._program, self._per_row, self._may_carry = program, per_row, most_carried
        self._steps: list[Step] = []
        self._statistics = self._carried = 0
        #: Where the values are that later steps can read, by their positions in the program.
        self._places: dict[int, Place] = {}
        #: The values that vary along a row.
        self._varying: set[int] = set()
        for position, (op, _, args, attr) in enumerate(program.instructions):
            inherits = op not in REDUCTIONS and not self._varying.isdisjoint(args)
            if inherits or op in ROTATIONS or (op == "input" and not per_row[attr]):
                self._varying.add(position)
        #: The floats that a phase reads as statistics, if it needs them.
        self._of_rows = {
            position
            for position, (op, kind, *_) in enumerate(program.instructions)
            if position not in self._varying and kind is Kind.REAL and op not in SOURCES
        }

    def schedule(self) -> Schedule:
        steps, loads = self._program.instructions, []
        for position, (op, _, _, attr) in enumerate(steps):
            if op == "input" and self._per_row[attr]:
                self._places[position] = self._new(Home.STATISTIC)
                loads.append((attr, self._places[position].number))
            elif op == "input":
                self._places[position] = Place(Home.OPERAND, attr)
        outputs = dict(enumerate(self._program.outputs, self._program.inputs))
        of_elements = {n: position for n, position in outputs.items() if not self._per_row[n]}
        heights = _heights(self._program)
        for height in reversed(range(max(heights.values(), default=-1) + 1)):
            later = [steps[n].args[0] for n, own in heights.items() if own < height]
            now = [n for n, own in heights.items() if own == height]
            now.sort(key=lambda n: steps[n].op in ROTATIONS)
            self._reduce(now, [*later, *of_elements.values()])
        if of_elements:
            writes = [Place(Home.OPERAND, n) for n in of_elements]
            self._phase(list(of_elements.values()), writes)
        of_rows = {n: position for n, position in outputs.items() if self._per_row[n]}
        self._compute_statistics(list(of_rows.values()))
        stores = tuple((n, self._places[position].number) for n, position in of_rows.items())
        return Schedule(tuple(self._steps), self._statistics, self._carried, tuple(loads), stores)

    def _new(self, home: Home) -> Place:
        if home is Home.STATISTIC:
            self._statistics += 1
            return Place(home, self._statistics - 1)
        self._carried += 1
        return Place(home, self._carried - 1)

    def _reduce(self, collectives: Sequence[int], later: Sequence[int]) -> None:
        """The phase that ends in ``collectives``. Later phases will compute ``later``."""
        steps = self._program.instructions
        terms = [steps[n].args[0] for n in collectives]
        carried = self._worth_carrying(terms, later)
        homes = [Home[steps[n].op.upper()] for n in collectives] + [Home.CARRIED] * len(carried)
        places = [self._new(Home.STATISTIC if home.reduces else Home.CARRIED) for home in homes]
        writes = [place._replace(home=home) for place, home in zip(places, homes, strict=True)]
        self._phase(terms + carried, writes)
        self._places.update(zip([*collectives, *carried], places, strict=True))

    def _worth_carrying(self, terms: Sequence[int], later: Sequence[int]) -> list[int]:
        steps, given = self._program.instructions, self._places.keys() | self._of_rows
        computed = {n for n in needed(steps, terms, given) if steps[n].kind is Kind.REAL}
        computed = (computed & self._varying) - given
        shared = [n for n in needed(steps, later, given | computed) if n in computed]
        costly = [n for n in reversed(shared) if is_costly(self._program, [n], given)]
        chosen = costly[: self._may_carry]
        self._may_carry -= len(chosen)
        return chosen

    def _phase(self, outputs: Sequence[int], writes: Sequence[Place]) -> None:
        found = needed(self._program.instructions, outputs, self._places.keys() | self._of_rows)
        self._compute_statistics([n for n in found if n in self._of_rows])
        self._add(outputs, writes, per_row=False)

    def _compute_statistics(self, positions: Sequence[int]) -> None:
        if missing := [n for n in dict.fromkeys(positions) if n not in self._places]:
            places = [self._new(Home.STATISTIC) for _ in missing]
            self._add(missing, places, per_row=True)
            self._places.update(zip(missing, places, strict=True))

    def _add(self, outputs: Sequence[int], writes: Sequence[Place], *, per_row: bool) -> None:
        program, inputs = extract(self._program, outputs, {n: n for n in self._places})
        reads = tuple(self._places[n] for n in inputs)
        self._steps.append(Step(program, reads, tuple(writes), per_row))
