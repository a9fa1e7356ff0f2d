"""Planning a program that reduces or rotates: which kernels to run, and what each hands on.

The planner repeatedly takes a collective whose operand can be computed from what is in memory. If
that runs along rows, one kernel does it, together with all the later work on the same rows. Any
other takes a pass of its own, which leaves its result in a temporary array.

All shapes here have the same rank, and an operand's stride is 0 wherever it has length 1.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from cudnn_act.arrays.overlap import same_elements
from cudnn_act.backends.layout import Layout, Operand, is_contiguous
from cudnn_act.calls.call import Call, dense_like
from cudnn_act.calls.passes import plan_pass
from cudnn_act.calls.rows import RowPass
from cudnn_act.calls.runner import Command
from cudnn_act.calls.trace import MAX_ARRAYS
from cudnn_act.formula.channels import Walk
from cudnn_act.formula.graph import Graph, Leaf
from cudnn_act.formula.phases import fits_one_kernel
from cudnn_act.formula.precision import Precision
from cudnn_act.formula.primitives import COLLECTIVES, ROTATIONS, Kind
from cudnn_act.formula.program import Instruction, Lowered, extract, lower, needed
from cudnn_act.formula.reductions import largest
from cudnn_act.formula.unrolling import unrolled
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape, ceil_div, fixed

T = TypeVar("T")

#: The most slices of an axis that one pass takes the maximum of.
_SLICES = 16
#: The most reductions in a pass that computes nothing else. Any kernel has room for these.
_MOST_IN_A_PASS = 8
#: A short axis is only written out if the program stays quick to compile.
_MOST_UNROLLED_FLOPS = 600


class Goal(NamedTuple):
    """Where one of the program's outputs goes."""

    shape: Shape
    operand: Operand


class _Extent(NamedTuple):
    """The shape of a collective's operand, and those of its axes that are longer than 1."""

    shape: Shape
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def reduced(self) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))


def plan_reducing(call: Call, lowered: Lowered, goals: Sequence[Goal]) -> list[Command]:
    """The commands that fill ``goals``. ``call.shapes`` must know the program's leaves."""
    allocated = len(call.specs)
    if call.request.blend is None:
        commands = _Planner(call, lowered, goals).plan()
        if not _may_overwrite_an_input(call, commands):
            return commands
        del call.specs[allocated:]
    # Compute all results first, and then copy them. A copy can also blend.
    detours = []
    for shape, (_, dtype, *_) in goals:
        slot = call.scratch(
            shape, None if dtype.is_float and call.request.blend is not None else dtype
        )
        detours.append(Goal(shape, call.whole(slot)))
    commands = _Planner(call, lowered, detours).plan()
    return commands + [
        call.copy(shape, detour.operand, target)
        for detour, (shape, target) in zip(detours, goals, strict=True)
        if 0 not in shape
    ]


def _may_overwrite_an_input(call: Call, commands: Sequence[Command]) -> bool:
    """Whether a call in place could write an element that has yet to be read.

    One kernel reads all of an index before it writes any, so that much is safe.
    """
    layouts, given = [command.task.layout for command in commands], len(call.names)
    for position, layout in enumerate(layouts):
        written = [o for o in layout.outputs + layout.sums if o.slot < given]
        for out, later in itertools.product(written, layouts[position:]):
            places = [(o.strides, o.offset) for o in written if o.slot == out.slot]
            for slot, _, strides, offset, _ in later.inputs:
                may_be_out = slot < given and same_elements(call.specs[slot], call.specs[out.slot])
                if may_be_out and (later is not layout or (strides, offset) not in places):
                    return True
    return False


class _Planner:
    def __init__(self, call: Call, lowered: Lowered, goals: Sequence[Goal]) -> None:
        self._call = call
        program, shapes = lowered.program, call.shapes
        leaves = [*lowered.leaves, *(i.attr for i in program.instructions if i.op in COLLECTIVES)]
        ranks = [len(shape) for shape in (*map(shapes.of_leaf, leaves), *(g.shape for g in goals))]
        self._rank = max(ranks, default=0)
        self._commands: list[Command] = []
        #: By their positions in the program, the values that are in memory.
        self._stored: dict[int, Operand] = {}
        self._extents: dict[int, _Extent] = {}
        self._lowered = self._simplified(lowered)
        self._steps = self._lowered.program.instructions
        self._goals = [
            (position, Goal(self._padded(goal.shape), self._spread(*goal)))
            for position, goal in zip(self._lowered.program.outputs, goals, strict=True)
            if 0 not in goal.shape
        ]

    def _padded(self, shape: Shape) -> Shape:
        return (1,) * (self._rank - len(shape)) + shape

    def _spread(self, shape: Shape, operand: Operand) -> Operand:
        walk = Walk(shape, operand.strides).broadcast_to(self._padded(shape))
        return operand._replace(strides=walk.strides)

    def _simplified(self, lowered: Lowered) -> Lowered:
        """The program without the reductions that need no kernel, now that sizes are known."""
        program = lowered.program
        one = Instruction("const", Kind.REAL, attr=program.precision.to_bits(1.0))
        steps: list[Instruction] = []
        moved: list[int] = []
        counts: list[int] = []
        for op, kind, args, attr in program.instructions:
            step = Instruction(op, kind, tuple(moved[arg] for arg in args), attr)
            if op == "input":
                self._stored[len(steps)] = self._input(lowered.leaves[attr])
            elif op in COLLECTIVES:
                extent = self._extent(attr)
                if not extent.axes:
                    moved.append(step.args[0])
                    continue
                if not extent.length:
                    nothing = program.precision.to_bits(-math.inf if op == "max" else 0.0)
                    step = Instruction("const", kind, attr=nothing)
                elif op == "sum" and steps[step.args[0]] == one:
                    step = Instruction("uniform", kind, attr=program.uniforms + len(counts))
                    counts.append(fixed(extent.length))
                else:
                    self._extents[len(steps)] = extent
            moved.append(len(steps))
            steps.append(step)
        program = dataclasses.replace(
            program,
            instructions=tuple(steps),
            outputs=tuple(moved[n] for n in program.outputs),
            uniforms=program.uniforms + len(counts),
        )
        return lowered._replace(program=program, scalars=lowered.scalars.followed_by(counts))

    def _input(self, leaf: int) -> Operand:
        slot = self._call.trace.graph.leaves[leaf].array
        spec = self._call.specs[slot]
        walk = self._call.shapes.walk(leaf, Walk(spec.shape, spec.strides))
        return self._spread(walk.shape, Operand(slot, spec.dtype, *walk[1:]))

    def _extent(self, leaf: int) -> _Extent:
        across = self._call.trace.graph.across(leaf)
        assert across is not None
        shape = self._padded(self._call.shapes.broadcast(across.operand))
        axes = (self._rank + axis for axis in across.axes if -axis <= self._rank)
        return _Extent(shape, tuple(axis for axis in axes if shape[axis] != 1))

    # What to do next

    def plan(self) -> list[Command]:
        while pending := self._pending():
            waits = self._waits()
            ready = [n for n in pending if not waits[self._steps[n].args[0]]]
            rows = ((n, row) for n in ready if (row := self._row(n)))
            first, row = next(rows, (ready[0], None))
            op, extent = self._steps[first].op, self._extents[first]
            alike = [n for n in ready if self._extents[n] == extent]
            if row and extent.length <= self._call.backend.longest_row:
                whole = self._together(extent, with_sums=True)
                self._commands += RowPass(self._call, row).plan(*whole)
            elif row:
                reductions = [n for n in alike if self._steps[n].op not in ROTATIONS]
                self._long_rows(reductions[:_MOST_IN_A_PASS], row)
            elif op in ROTATIONS:
                self._rotate(first)
            elif self._is_very_short(extent):
                self._unroll(extent)
            elif op == "sum":
                self._sum([n for n in alike if self._steps[n].op == "sum"])
            else:
                self._maximum(first)
        while self._goals:  # the statistics first, so that a larger pass can read them
            shape = min((goal.shape for _, goal in self._goals), key=math.prod)
            goals = _take(self._goals, [goal.shape == shape for _, goal in self._goals])
            self._elementwise(shape, [n for n, _ in goals], [goal.operand for _, goal in goals])
            self._stored |= {n: goal.operand for n, goal in goals if self._is_exact(goal.operand)}
        return self._commands

    def _is_exact(self, target: Operand) -> bool:
        """Whether it is an array of the call's own, which holds values as they were computed."""
        return target.slot >= len(self._call.names) and target.dtype == self._call.precision.name

    def _pending(self, without: Iterable[int] = ()) -> list[int]:
        """The collectives that the goals still need, looking no further than those ``without``."""
        given = self._stored.keys() | without
        found = needed(self._steps, (position for position, _ in self._goals), given)
        return [n for n in found if n in self._extents and n not in self._stored]

    def _waits(self) -> list[frozenset[int]]:
        """For each value, the nearest collectives that it depends on and that are not in memory."""
        waits: list[frozenset[int]] = []
        for position, step in enumerate(self._steps):
            if position in self._stored or position in self._extents:
                waits.append(frozenset([position] * (position not in self._stored)))
            else:
                waits.append(frozenset().union(*(waits[arg] for arg in step.args)))
        return waits

    def _row(self, position: int) -> list[int] | None:
        """A collective's axes in the order of a row, unless it is better done in another way."""
        shape, axes = self._extents[position]
        if self._steps[position].op in ROTATIONS and not self._has_room([position]):
            return None
        rest = (size == 1 or axis in axes for axis, size in enumerate(shape) if axis > axes[0])
        is_fixed = self._call.trace.graph.has_fixed_order or self._steps[position].op in ROTATIONS
        if is_fixed and all(rest):
            return list(axes)
        _, inputs = self._part(self._steps[position].args)
        if not inputs:
            return None
        guide = max(inputs, key=Layout(shape, (), ()).elements)
        row = sorted(axes, key=lambda axis: -abs(guide.strides[axis]))
        sizes, strides = ([values[axis] for axis in row] for values in (shape, guide.strides))
        return row if is_contiguous(sizes, strides, guide.size) else None

    def _has_room(self, collectives: Sequence[int]) -> bool:
        ops, width = [self._steps[n].op for n in collectives], self._extents[collectives[0]].length
        return fits_one_kernel(ops, width, self._call.precision.width // 8)

    # The kinds of pass

    def _together(self, extent: _Extent, *, with_sums: bool) -> tuple[Lowered, Layout]:
        """One pass for the collectives of this extent, and for whatever needs no others.

        ``with_sums`` it also takes sums over other axes, such as the gradients of weights.
        """
        inside: set[int] = set()
        summed: list[int] = []
        rotations, waits = 0, self._waits()
        for n in self._pending():
            (op, _, (operand,), _), own = self._steps[n], self._extents[n]
            if own.shape != extent.shape or not waits[operand] <= inside:
                continue
            if own.axes == extent.axes and self._has_room([*inside, n]):
                inside.add(n)
                rotations += op in ROTATIONS
            elif with_sums and op == "sum" and set(own.axes).isdisjoint(extent.axes):
                summed.append(n)
        fits = [extent.shape, extent.reduced][: 1 + (len(inside) > rotations)]
        goals = _take(self._goals, [g.shape in fits and waits[n] <= inside for n, g in self._goals])
        kept = [n for n in self._pending(without=[*inside, *summed]) if n in inside]
        outputs = [*(n for n, _ in goals), *kept, *(self._steps[n].args[0] for n in summed)]
        lowered, inputs = self._part(outputs)
        targets = (*(goal.operand for _, goal in goals), *map(self._destination, kept))
        return lowered, Layout(extent.shape, inputs, targets, tuple(map(self._destination, summed)))

    def _is_very_short(self, extent: _Extent) -> bool:
        """Whether it is one axis whose every slice can be an operand of its own."""
        arrays = len(self._stored) + len(self._goals) + len(self._extents)
        is_small = extent.length * self._lowered.program.flops <= _MOST_UNROLLED_FLOPS
        return len(extent.axes) == 1 and is_small and extent.length * arrays <= MAX_ARRAYS

    def _unroll(self, extent: _Extent) -> None:
        (lowered, layout), (axis,) = self._together(extent, with_sums=False), extent.axes
        length = fixed(extent.length)

        def slices(operand: Operand) -> list[Operand]:
            step = operand.strides[axis]
            return [operand.shifted(n * step) for n in range(length if step else 1)]

        copies = tuple(len(slices(operand)) for operand in layout.operands)
        inputs, outputs = (
            tuple(each for operand in group for each in slices(operand))
            for group in (layout.inputs, layout.outputs)
        )
        program = unrolled(lowered.program, copies, length)
        self._run(lowered._replace(program=program), Layout(extent.reduced, inputs, outputs))

    def _long_rows(self, reductions: list[int], row: list[int]) -> None:
        (lowered, inputs), shape = self._part(reductions), self._extents[reductions[0]].shape
        layout = Layout(shape, inputs, tuple(map(self._destination, reductions)))
        self._commands += RowPass(self._call, row).plan(lowered, layout)

    def _sum(self, sums: list[int]) -> None:
        lowered, inputs = self._part([self._steps[n].args[0] for n in sums])
        layout = Layout(
            self._extents[sums[0]].shape, inputs, (), tuple(map(self._destination, sums))
        )
        self._run(lowered, layout)

    def _maximum(self, position: int) -> None:
        """Take a maximum in elementwise passes, each of which compares some slices of one axis.

        The last slice may overlap the one before, which changes no maximum.
        """
        shape, axes = extent = self._extents[position]
        source = self._operand_of(position)
        for axis in sorted(axes, key=lambda axis: -abs(source.strides[axis])):
            while (length := shape[axis]) > 1:
                part, step = ceil_div(length, _SLICES), source.strides[axis]
                starts = [n * part for n in range(fixed(ceil_div(length, part)) - 1)]
                slices = [source.shifted(start * step) for start in (*starts, length - part)]
                shape = (*shape[:axis], part, *shape[axis + 1 :])
                is_last = shape == extent.reduced
                source = self._destination(position) if is_last else self._temporary(shape)
                lowered = _largest_of(self._call.precision, len(slices))
                self._run(lowered, Layout(shape, tuple(slices), (source,)))

    def _rotate(self, position: int) -> None:
        """For rows that are too long to be rotated within a kernel."""
        *outer, width = self._extents[position].shape

        def sides(whole: Operand) -> tuple[Operand, Operand]:
            *strides, step = whole.strides
            if self._steps[position].op == "rotate_halves":
                return whole, whole.shifted(width // 2 * step)
            even = whole._replace(strides=(*strides, 2 * step))
            return even, even.shifted(step)

        source, target = self._operand_of(position), self._temporary((*outer, width))
        layout = Layout((*outer, width // 2), sides(source), sides(target))
        self._run(_quarter_turn(self._call.precision), layout)
        self._stored[position] = target

    def _elementwise(self, shape: Shape, values: Sequence[int], targets: Sequence[Operand]) -> None:
        lowered, inputs = self._part(values)
        self._run(lowered, Layout(shape, inputs, tuple(targets)))

    # Programs and memory

    def _run(self, lowered: Lowered, layout: Layout) -> None:
        self._commands += plan_pass(self._call, lowered, layout, compensated=True)

    def _part(self, values: Sequence[int]) -> tuple[Lowered, tuple[Operand, ...]]:
        """The program that computes these values from what is in memory, and its inputs."""
        program, inputs = extract(self._lowered.program, values, {n: n for n in self._stored})
        return self._lowered._replace(program=program), tuple(self._stored[n] for n in inputs)

    def _operand_of(self, position: int) -> Operand:
        """A collective's operand, which is first computed if it is not in memory."""
        (operand,), shape = self._steps[position].args, self._extents[position].shape
        if operand in self._stored:
            return self._stored[operand]
        self._elementwise(shape, [operand], [target := self._temporary(shape)])
        return target

    def _destination(self, position: int) -> Operand:
        """Where a collective's result is to be stored: in a goal, if nothing else needs it."""
        extent = self._extents[position]
        shape = extent.shape if self._steps[position].op in ROTATIONS else extent.reduced
        is_own = [n == position and goal.shape == shape for n, goal in self._goals]
        others = (n for (n, _), own in zip(self._goals, is_own, strict=True) if not own)
        if sum(is_own) == 1 and position not in needed(self._steps, others, self._stored):
            ((_, goal),) = _take(self._goals, is_own)
            return goal.operand
        self._stored[position] = self._temporary(shape)
        return self._stored[position]

    def _temporary(self, shape: Shape) -> Operand:
        call = self._call
        slot = call.allocate(dense_like(call.model, shape, DType(call.precision.name)))
        return self._spread(shape, call.whole(slot))


def _take(items: list[T], chosen: Sequence[bool]) -> list[T]:
    """Remove the chosen items from a list, and give them."""
    taken = list(itertools.compress(items, chosen))
    items[:] = [item for item, gone in zip(items, chosen, strict=True) if not gone]
    return taken


@functools.lru_cache(maxsize=2 * _SLICES)
def _largest_of(precision: Precision, count: int) -> Lowered:
    graph = Graph(precision)
    with graph.recording():
        of_a_row = lower(graph, [largest(graph.read(Leaf(0, "")), (-1,))])
    return of_a_row._replace(program=unrolled(of_a_row.program, (count, 1), count))


@functools.cache
def _quarter_turn(precision: Precision) -> Lowered:
    graph = Graph(precision)
    with graph.recording():
        a, b = (graph.read(Leaf(n, "")) for n in range(2))
        return lower(graph, [-b, a])
