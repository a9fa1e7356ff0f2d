"""Planning a program that reduces or rotates: which kernels to run, and what each hands on.

A *collective* is an instruction that needs other elements than its own: a sum, a maximum or a
rotation. The planner repeatedly takes a collective whose operand can be computed from the values
that are in memory. If the collective runs along rows, one kernel does it, together with all the
later work on the same rows. Any other collective takes a pass of its own, which leaves its result
in a temporary array. Elementwise passes then compute the outputs that remain.

A value is known by its *position*, which is the index of its instruction in the program. All shapes
here have the same rank, and an operand's stride is 0 wherever it has length 1.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from cudnn_act.arrays.overlap import same_elements
from cudnn_act.backends.layout import Layout, Operand, collapse, is_contiguous
from cudnn_act.calls import labels
from cudnn_act.calls.call import Call, dense_like
from cudnn_act.calls.joining import joined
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

#: A maximum across rows compares slices of an axis. This is the most slices that one pass reads.
_SLICES = 16
#: The most reductions in one pass over very long rows. Every kernel has shared memory for so many.
_MOST_IN_A_PASS = 8
#: The most arithmetic in a program that is unrolled over a short axis. More is slow to compile.
_MOST_UNROLLED_FLOPS = 600


class Goal(NamedTuple):
    """Where one of the program's outputs goes."""

    shape: Shape
    operand: Operand


class _Extent(NamedTuple):
    """The elements that a collective works on."""

    #: The shape of the collective's operand.
    shape: Shape
    #: The axes that it reduces or rotates, without those of length 1.
    axes: tuple[int, ...]
    #: For a sample, the step along each axis of the operand. ``shape`` is then the sample's.
    steps: Shape = ()

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def reduced(self) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))

    @property
    def sample(self) -> _Extent:
        """Evenly spaced elements: about one in 32, but from 128 to 4,096 of them.

        The last axis is kept whole if it is short, so that the reads are contiguous. The first
        gets the places that remain, because the images of a batch differ more than their lines do.
        """
        shape, steps = list(self.shape), [1] * len(self.shape)
        wanted = min(max(fixed(self.length) // 32, 128), 4096)
        for axis in reversed(self.axes):
            most = max(wanted, 4) if axis == self.axes[0] else 64 if axis == self.axes[-1] else 7
            steps[axis] = ceil_div(size := fixed(shape[axis]), most)
            shape[axis] = size // steps[axis]
            wanted //= shape[axis]
        return _Extent(tuple(shape), self.axes, tuple(steps))


def plan_reducing(call: Call, lowered: Lowered, goals: Sequence[Goal]) -> list[Command]:
    """The commands that fill ``goals``. ``call.shapes`` must know the program's leaves."""
    allocated = len(call.specs)
    if call.request.blend is None:
        commands = _Planner(call, lowered, goals).plan()
        if not _may_overwrite_an_input(call, commands):
            return commands
        del call.specs[allocated:]
    # The call blends, or would overwrite an input too early. So the results first go to scratch
    # arrays, and are then copied to their goals. `Call.recipe` adds any blend to those copies.
    detours = []
    for shape, target in goals:
        is_unrounded = target.dtype.is_float and call.request.blend is not None
        slot = call.scratch(shape, None if is_unrounded else target.dtype)
        detours.append(Goal(shape, call.whole(slot)))
    commands = _Planner(call, lowered, detours).plan()
    return commands + [
        call.copy(shape, detour.operand, target)
        for detour, (shape, target) in zip(detours, goals, strict=True)
        if 0 not in shape
    ]


def _may_overwrite_an_input(call: Call, commands: Sequence[Command]) -> bool:
    """Whether a call in place could write an element that has yet to be read.

    A kernel reads all of its inputs at an index before it writes any output there. So it may write
    over an input that it walks in the same way, if no later kernel reads that input.
    """
    layouts, given = [command.task.layout for command in commands], len(call.names)
    for position, layout in enumerate(layouts):
        written = [o for o in layout.outputs + layout.sums if o.slot < given]
        for out, later in itertools.product(written, layouts[position:]):
            places = [(o.strides, o.offset) for o in written if o.slot == out.slot]
            for read in later.inputs:
                specs = call.specs[read.slot], call.specs[out.slot]
                may_be_out = read.slot < given and same_elements(*specs)
                if may_be_out and (
                    later is not layout or (read.strides, read.offset) not in places
                ):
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
        #: By their positions, the collectives that need a kernel.
        self._domains: dict[int, _Extent] = {}
        self._lowered = self._simplified(lowered)
        self._instructions = self._lowered.program.instructions
        #: The goals that are yet to be filled, each with the position of its value.
        self._goals = [
            (position, Goal(self._padded(goal.shape), self._spread(*goal)))
            for position, goal in zip(self._lowered.program.outputs, goals, strict=True)
            if 0 not in goal.shape
        ]

    def _padded(self, shape: Shape) -> Shape:
        return (1,) * (self._rank - len(shape)) + shape

    def _spread(self, shape: Shape, operand: Operand) -> Operand:
        """An operand of ``shape`` at the planner's rank, with stride 0 along axes of length 1."""
        walk = Walk(shape, operand.strides).broadcast_to(self._padded(shape))
        return operand._replace(strides=walk.strides)

    def _simplified(self, lowered: Lowered) -> Lowered:
        """The program without the collectives that need no kernel, now that sizes are known.

        A reduction of one element is that element, and one of no elements is a constant. A sum of
        ones is a count, which the host passes as a uniform. This also notes each input in
        ``_stored``, and each remaining collective in ``_domains``.
        """
        program = lowered.program
        one = Instruction("const", Kind.REAL, attr=program.precision.to_bits(1.0))
        kept: list[Instruction] = []
        moved: list[int] = []  # the new position of each old one
        counts: list[int] = []
        for op, kind, args, attr in program.instructions:
            instruction = Instruction(op, kind, tuple(moved[arg] for arg in args), attr)
            if op == "input":
                self._stored[len(kept)] = self._input(lowered.leaves[attr])
            elif op == "classes":
                self._stored[len(kept)] = self._classes(attr, kept, instruction.args[0])
                instruction = Instruction("input", kind)
            elif op in COLLECTIVES:
                domain = self._domain(attr)
                if not domain.axes:
                    moved.append(instruction.args[0])
                    continue
                if not domain.length:
                    neutral = program.precision.to_bits(-math.inf if op == "max" else 0.0)
                    instruction = Instruction("const", kind, attr=neutral)
                elif op == "sum" and kept[instruction.args[0]] == one:
                    instruction = Instruction("uniform", kind, attr=program.uniforms + len(counts))
                    counts.append(fixed(domain.length))
                else:
                    self._domains[len(kept)] = domain
            moved.append(len(kept))
            kept.append(instruction)
        program = dataclasses.replace(
            program,
            instructions=tuple(kept),
            outputs=tuple(moved[n] for n in program.outputs),
            uniforms=program.uniforms + len(counts),
        )
        return lowered._replace(program=program, scalars=lowered.scalars.followed_by(counts))

    def _input(self, leaf: int) -> Operand:
        slot = self._call.trace.graph.leaves[leaf].array
        spec = self._call.specs[slot]
        walk = self._call.shapes.walk(leaf, Walk(spec.shape, spec.strides))
        return self._spread(walk.shape, Operand(slot, spec.dtype, walk.strides, walk.offset))

    def _classes(self, leaf: int, steps: Sequence[Instruction], label: int) -> Operand:
        """The table of class numbers. This also plans the check of the labels behind ``label``."""
        call, shape = self._call, self._domain(leaf).shape
        across = call.trace.graph.across(leaf)
        assert across is not None
        (source,) = (self._stored[n] for n in needed(steps, [label], ()) if n in self._stored)
        self._commands += labels.plan_check(call, source, shape, across)
        return labels.class_numbers(call, shape, *across.axes)

    def _domain(self, leaf: int) -> _Extent:
        across = self._call.trace.graph.across(leaf)
        assert across is not None
        shape = self._padded(self._call.shapes.broadcast(across.operand))
        axes = (self._rank + axis for axis in across.axes if -axis <= self._rank)
        whole = _Extent(shape, tuple(axis for axis in axes if shape[axis] != 1))
        return whole.sample if across.is_sampled and whole.length else whole

    # What to do next

    def plan(self) -> list[Command]:
        while pending := self._pending():
            blockers = self._blockers()
            ready = [n for n in pending if not blockers[self._instructions[n].args[0]]]
            if samples := [n for n in ready if self._domains[n].steps]:
                self._sum_a_sample(samples[0])
                continue
            # Collectives that will share a pass with others had better wait for those.
            waiting = [
                self._domains[n]
                for n in pending
                for blocker in blockers[self._instructions[n].args[0]]
                if self._domains[blocker] != self._domains[n]
            ]
            ready.sort(key=lambda n: self._domains[n] in waiting)
            rows = ((n, row) for n in ready if (row := self._row(n)))
            first, row = next(rows, (ready[0], None))
            op, domain = self._instructions[first].op, self._domains[first]
            alike = [n for n in ready if self._domains[n] == domain]
            if row and domain.length <= self._call.backend.longest_row:
                whole = self._together(domain, with_sums=True)
                self._commands += RowPass(self._call, row).plan(*whole)
            elif row:
                reductions = [n for n in alike if self._instructions[n].op not in ROTATIONS]
                self._long_rows(reductions[:_MOST_IN_A_PASS], row)
            elif op in ROTATIONS:
                self._rotate(first)
            elif self._is_very_short(domain):
                self._unroll(domain)
            elif op == "sum":
                self._sum([n for n in alike if self._instructions[n].op == "sum"])
            else:
                self._maximum(first)
        while self._goals:  # the smallest first, such as a mean, so that larger passes can read it
            shape = min((goal.shape for _, goal in self._goals), key=math.prod)
            goals = _take(self._goals, [goal.shape == shape for _, goal in self._goals])
            self._elementwise(shape, [n for n, _ in goals], [goal.operand for _, goal in goals])
            self._stored |= {
                n: goal.operand for n, goal in goals if self._is_readable(goal.operand)
            }
        return joined(self._commands)

    def _is_readable(self, target: Operand) -> bool:
        """Whether later passes may read a goal: the call allocates it, and it is not rounded."""
        return target.slot >= len(self._call.names) and target.dtype == self._call.precision.name

    def _pending(self, stop_at: Iterable[int] = ()) -> list[int]:
        """The collectives that the goals still need and that are not in memory.

        Any that the goals only need by way of the positions in ``stop_at`` are left out.
        """
        given = self._stored.keys() | stop_at
        found = needed(self._instructions, (position for position, _ in self._goals), given)
        return [n for n in found if n in self._domains and n not in self._stored]

    def _blockers(self) -> list[frozenset[int]]:
        """For each value, the collectives that have to run before it can be computed.

        Only the nearest count. A collective that is not in memory is its own one blocker.
        """
        blockers: list[frozenset[int]] = []
        for position, instruction in enumerate(self._instructions):
            if position in self._stored or position in self._domains:
                blockers.append(frozenset([position] * (position not in self._stored)))
            else:
                blockers.append(frozenset().union(*(blockers[arg] for arg in instruction.args)))
        return blockers

    def _row(self, position: int) -> list[int] | None:
        """A collective's axes, outermost first, if a row kernel should do it. Otherwise None.

        The last axes are rows even if the arrays have to be copied for that, because their order
        of addition is promised. Other axes are rows if the largest input is contiguous along them.
        """
        shape, axes, _ = self._domains[position]
        if self._instructions[position].op in ROTATIONS and not self._has_room([position]):
            return None
        are_last = (size == 1 or axis in axes for axis, size in enumerate(shape) if axis > axes[0])
        is_fixed = (
            self._call.trace.graph.has_fixed_order or self._instructions[position].op in ROTATIONS
        )
        if is_fixed and all(are_last):
            return list(axes)
        _, inputs = self._program_for(self._instructions[position].args)
        if not inputs:
            return None
        largest = max(inputs, key=Layout(shape, (), ()).elements)
        row = sorted(axes, key=lambda axis: -abs(largest.strides[axis]))
        sizes, strides = ([values[axis] for axis in row] for values in (shape, largest.strides))
        return row if is_contiguous(sizes, strides, largest.size) else None

    def _has_room(self, collectives: Sequence[int]) -> bool:
        """Whether one kernel has enough shared memory for all of these collectives."""
        ops, width = (
            [self._instructions[n].op for n in collectives],
            self._domains[collectives[0]].length,
        )
        return fits_one_kernel(ops, width, self._call.precision.width // 8)

    # The kinds of pass

    def _together(self, domain: _Extent, *, with_sums: bool) -> tuple[Lowered, Layout]:
        """One pass for the collectives of this domain, and for the goals that need no others.

        If ``with_sums`` is set, the pass also takes sums across its rows, such as the gradients of
        weights. The goals that it fills are taken off the list.
        """
        inside: set[int] = set()
        summed: list[int] = []
        rotations, blockers = 0, self._blockers()
        for n in self._pending():
            instruction, own = self._instructions[n], self._domains[n]
            op, (operand,) = instruction.op, instruction.args
            if own.steps or own.shape != domain.shape or not blockers[operand] <= inside:
                continue
            if own.axes == domain.axes and self._has_room([*inside, n]):
                inside.add(n)
                rotations += op in ROTATIONS
            elif with_sums and op == "sum" and set(own.axes).isdisjoint(domain.axes):
                summed.append(n)
        # A kernel writes whole rows. If it reduces, it can also write one value for each row.
        fits = [domain.shape, domain.reduced] if len(inside) > rotations else [domain.shape]
        goals = _take(
            self._goals, [g.shape in fits and blockers[n] <= inside for n, g in self._goals]
        )
        # The collectives that later passes need are written to memory too.
        kept = [n for n in self._pending(stop_at=[*inside, *summed]) if n in inside]
        outputs = [*(n for n, _ in goals), *kept, *(self._instructions[n].args[0] for n in summed)]
        lowered, inputs = self._program_for(outputs)
        targets = (*(goal.operand for _, goal in goals), *map(self._destination, kept))
        return lowered, Layout(domain.shape, inputs, targets, tuple(map(self._destination, summed)))

    def _is_very_short(self, domain: _Extent) -> bool:
        """Whether the domain has one axis, so short that each slice can be its own operand."""
        arrays = len(self._stored) + len(self._goals) + len(self._domains)
        is_small = domain.length * self._lowered.program.flops <= _MOST_UNROLLED_FLOPS
        return len(domain.axes) == 1 and is_small and domain.length * arrays <= MAX_ARRAYS

    def _unroll(self, domain: _Extent) -> None:
        """Reduce a very short axis in an elementwise pass that repeats the work for each slice."""
        (lowered, layout), (axis,) = self._together(domain, with_sums=False), domain.axes
        length = fixed(domain.length)

        def slices(operand: Operand) -> list[Operand]:
            step = operand.strides[axis]
            return [operand.shifted(n * step) for n in range(length if step else 1)]

        copies = tuple(len(slices(operand)) for operand in layout.operands)
        inputs, outputs = (
            tuple(each for operand in group for each in slices(operand))
            for group in (layout.inputs, layout.outputs)
        )
        program = unrolled(lowered.program, copies, length)
        self._run(lowered._replace(program=program), Layout(domain.reduced, inputs, outputs))

    def _long_rows(self, reductions: list[int], row: list[int]) -> None:
        """Reduce rows that are too long for one kernel. The pass computes nothing else."""
        (lowered, inputs), shape = self._program_for(reductions), self._domains[reductions[0]].shape
        layout = Layout(shape, inputs, tuple(map(self._destination, reductions)))
        self._commands += RowPass(self._call, row).plan(lowered, layout)

    def _sum(self, sums: list[int]) -> None:
        """Take sums of one domain, which does not lie along rows, in a pass of their own."""
        lowered, inputs = self._program_for([self._instructions[n].args[0] for n in sums])
        layout = Layout(
            self._domains[sums[0]].shape, inputs, (), tuple(map(self._destination, sums))
        )
        self._run(lowered, layout)

    def _sum_a_sample(self, position: int) -> None:
        """It takes one launch, and each term is from the middle of its step."""
        shape, _, steps = self._domains[position]

        def sampled(whole: Operand) -> Operand:
            pairs = list(zip(whole.strides, steps, strict=True))
            middle = whole.shifted(sum(stride * (step // 2) for stride, step in pairs))
            return middle._replace(strides=tuple(stride * step for stride, step in pairs))

        lowered, inputs = self._program_for(self._instructions[position].args)
        layout = Layout(shape, tuple(map(sampled, inputs)), (), (self._destination(position),))
        self._commands.append(self._call.generated(lowered, collapse(layout), compensated=True))

    def _maximum(self, position: int) -> None:
        """Take a maximum in elementwise passes, each of which compares some slices of one axis.

        The last slice may overlap the one before, which changes no maximum.
        """
        shape, axes, _ = domain = self._domains[position]
        source = self._operand_of(position)
        for axis in sorted(axes, key=lambda axis: -abs(source.strides[axis])):
            while (length := shape[axis]) > 1:
                part, step = ceil_div(length, _SLICES), source.strides[axis]
                starts = [n * part for n in range(fixed(ceil_div(length, part)) - 1)]
                slices = [source.shifted(start * step) for start in (*starts, length - part)]
                shape = (*shape[:axis], part, *shape[axis + 1 :])
                is_last = shape == domain.reduced
                source = self._destination(position) if is_last else self._temporary(shape)
                lowered = _largest_of(self._call.precision, len(slices))
                self._run(lowered, Layout(shape, tuple(slices), (source,)))

    def _rotate(self, position: int) -> None:
        """Rotate rows that are too long for a row kernel, in an elementwise pass over each pair."""
        *outer, width = self._domains[position].shape

        def sides(whole: Operand) -> tuple[Operand, Operand]:
            *strides, step = whole.strides
            if self._instructions[position].op == "rotate_halves":
                return whole, whole.shifted(width // 2 * step)
            even = whole._replace(strides=(*strides, 2 * step))
            return even, even.shifted(step)

        source, target = self._operand_of(position), self._temporary((*outer, width))
        layout = Layout((*outer, width // 2), sides(source), sides(target))
        self._run(_quarter_turn(self._call.precision), layout)
        self._stored[position] = target

    def _elementwise(self, shape: Shape, values: Sequence[int], targets: Sequence[Operand]) -> None:
        lowered, inputs = self._program_for(values)
        self._run(lowered, Layout(shape, inputs, tuple(targets)))

    # Programs and memory

    def _run(self, lowered: Lowered, layout: Layout) -> None:
        self._commands += plan_pass(self._call, lowered, layout, compensated=True)

    def _program_for(self, values: Sequence[int]) -> tuple[Lowered, tuple[Operand, ...]]:
        """The program that computes these values from what is in memory, and its inputs."""
        program, inputs = extract(self._lowered.program, values, {n: n for n in self._stored})
        return self._lowered._replace(program=program), tuple(self._stored[n] for n in inputs)

    def _operand_of(self, position: int) -> Operand:
        """A collective's operand, which is first computed if it is not in memory."""
        (operand,), shape = self._instructions[position].args, self._domains[position].shape
        if operand in self._stored:
            return self._stored[operand]
        self._elementwise(shape, [operand], [target := self._temporary(shape)])
        return target

    def _destination(self, position: int) -> Operand:
        """Choose where a collective's result is stored.

        If the result is one goal and no other goal needs it, that goal is filled directly.
        Otherwise the result goes to a temporary array, from which later passes read it.
        """
        domain = self._domains[position]
        shape = domain.shape if self._instructions[position].op in ROTATIONS else domain.reduced
        is_own = [n == position and goal.shape == shape for n, goal in self._goals]
        others = (n for (n, _), own in zip(self._goals, is_own, strict=True) if not own)
        if sum(is_own) == 1 and position not in needed(self._instructions, others, self._stored):
            ((_, goal),) = _take(self._goals, is_own)
            return goal.operand
        self._stored[position] = self._temporary(shape)
        return self._stored[position]

    def _temporary(self, shape: Shape) -> Operand:
        """A new array in the type that kernels compute in, and in the results' memory order."""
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
    """The program for the largest of ``count`` inputs, which is NaN if any of them is."""
    graph = Graph(precision)
    with graph.recording():
        of_a_row = lower(graph, [largest(graph.read(Leaf(0, "")), (-1,))])
    return of_a_row._replace(program=unrolled(of_a_row.program, (count, 1), count))


@functools.cache
def _quarter_turn(precision: Precision) -> Lowered:
    """The program that turns the pair ``(a, b)`` into ``(-b, a)``."""
    graph = Graph(precision)
    with graph.recording():
        a, b = (graph.read(Leaf(n, "")) for n in range(2))
        return lower(graph, [-b, a])
