"""A call while it is planned: what was asked, and its trace, dtypes, shapes and memory order."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudnn_act.arrays import numpy_arrays
from cudnn_act.arrays.base import Spec, c_strides
from cudnn_act.backends.base import Backend, Task
from cudnn_act.backends.layout import Layout, Operand, collapse, is_contiguous
from cudnn_act.calls import dispatch
from cudnn_act.calls.arguments import NUMBER_AS_DY, Description
from cudnn_act.calls.definition import Definition
from cudnn_act.calls.runner import Command, Recipe
from cudnn_act.calls.trace import MAX_ARRAYS, Role, Selected, Trace, Variant
from cudnn_act.devices.base import HOST
from cudnn_act.formula.channels import Shapes, Walk, reshaped
from cudnn_act.formula.hoisting import hoist
from cudnn_act.formula.precision import DOUBLE, SINGLE
from cudnn_act.formula.primitives import Kind
from cudnn_act.formula.program import Lowered, adding, blended
from cudnn_act.support.dtypes import DType, IntegerArrayError
from cudnn_act.support.sizes import Shape

#: Stands in for the first array of a call that has only numbers.
_NO_ARRAY = Spec(numpy_arrays.LIBRARY, HOST, DType.FLOAT64, (), ())


class Request(NamedTuple):
    """What a call asks of a formula, apart from its arguments."""

    backend: object = None
    #: None without ``blend=``. Else whether it reads ``out``; its factors are the last two numbers.
    blend: bool | None = None
    #: ``out``, or for gradients ``dy``, is a tuple with an array or None for each result.
    tuples: bool = False
    #: The inputs whose gradients are wanted, None meaning the first. It is empty for the result.
    wrt: tuple[str | None, ...] = ()
    #: Whether the gradients are returned as a tuple.
    several: bool = False
    #: ELU's alpha, in a request for a gradient that cuDNN might take. Its value decides that.
    alpha: float | None = None
    #: Nothing will run, so the backend may be absent or belong to another device.
    dry: bool = False


class Call:
    """What a planner starts from. The planner adds the arrays to allocate, and ends in ``recipe``.

    ``described`` has the formula's arguments, and then each ``dy``, ``y`` and ``out``.
    """

    #: Which backend runs the call, and why. ``cudnn.plan`` sets it.
    choice: dispatch.Choice

    def __init__(
        self,
        definition: Definition,
        trace: Callable[[Variant], Trace],
        request: Request,
        selected: Selected,
        described: Sequence[Description],
    ) -> None:
        self.definition, self.request = definition, request
        #: Every array of the call, by its slot. ``names`` is for those that the caller gave.
        self.specs: list[Spec] = []
        self.names: list[str] = []
        count = len(definition.names)
        self.added = [each if isinstance(each, Spec) else None for each in described[count:]]
        #: The results whose dy is a number. Such a dy is a kernel argument, and None in ``added``.
        self.number_dys = tuple(n for n, dy in enumerate(described[count:]) if dy is NUMBER_AS_DY)
        roles: list[Role] = []
        for name, argument in zip(definition.names, described, strict=False):
            if isinstance(argument, Spec):
                self._give(argument, name)
                roles.append(argument.dtype)
            else:
                roles.append(argument)
        self.arrays = arrays = list(self.specs)
        self.floats = [slot for slot, spec in enumerate(arrays) if spec.dtype.is_float]

        # Results take their library, dtype and memory order from the first float array. Without
        # one they are float64, or float32 beside an 8-bit array.
        leading = self.floats[definition.leading] if self.floats else 0
        model = arrays[leading] if arrays else _NO_ARRAY
        dtype = DType.FLOAT32 if any(a.dtype.is_quantized for a in arrays) else DType.FLOAT64
        dtype = model.dtype if self.floats else dtype
        self.device = model.device
        precision = DOUBLE if dtype is DType.FLOAT64 else SINGLE
        ranks, conditions = tuple(len(a.shape) for a in arrays), model.library.int8_conditions
        variant = Variant(tuple(roles), selected, precision, dtype, conditions, ranks)
        try:
            self.trace = trace(variant)
        except IntegerArrayError as error:
            raise arrays[error.array].library.refusal(arrays[error.array].dtype) from None
        if DType.FLOAT64 in self.trace.dtypes:
            self.trace = trace(variant._replace(precision=DOUBLE))
        self.precision, self.leaves = self.trace.graph.precision, self.trace.leaves
        self.model = model

    def measure(self) -> None:
        """Work out the shapes. A planner does this first, unless it only wants the trace."""
        model, trace = self.model, self.trace
        self.shapes = Shapes(self.leaves, [spec.shape for spec in self.arrays])
        shapes = trace.result_shapes(self.shapes)
        #: That of the first result, and of all unless the formula reduces.
        self.shape = shapes[0]
        self.results = list(map(functools.partial(dense_like, model), shapes, trace.dtypes))
        if not self.definition.keepdims:
            (result,), axes = self.results, range(-len(self.shape), 0)
            kept = [axis for axis in axes if axis not in trace.whole_axes]
            shape, strides = (tuple(each[a] for a in kept) for each in (self.shape, result.strides))
            self.results = [result._replace(shape=shape, strides=strides)]

    def with_reduced_axes(self, spec: Spec) -> Spec:
        """A result or its dy as the formula has it, which is with its reduced axes kept."""
        if self.definition.keepdims:
            return spec
        shape, strides, _ = reshaped(Walk(spec.shape, spec.strides), self.shape)
        return spec._replace(shape=shape, strides=strides)

    @functools.cached_property
    def backend(self) -> Backend:
        return dispatch.backend(self.choice.name)

    def per_result(self, name: str, given: list[Spec | None]) -> list[Spec | None]:
        """Check that ``out`` or ``dy`` has the form of what the formula returns."""
        count, formula = len(self.results), self.definition.name
        if self.request.tuples and not self.trace.is_tuple:
            raise TypeError(f"{name} must be an array, got a tuple; {formula} has one result")
        if self.trace.is_tuple:
            check_tuple(formula, name, count, len(given) if self.request.tuples else None)
        return given

    def _give(self, spec: Spec, name: str) -> int:
        if self.specs and spec.device is not self.specs[0].device:
            raise ValueError(
                f"{self.names[0]} is on {self.specs[0].device} but {name} is on {spec.device}; "
                "move one of them, as no call copies between devices"
            )
        self.names.append(name)
        return self.allocate(spec)

    def accept(self, given: Spec, name: str, like: Spec, *, any_float: bool = False) -> int:
        """Give a slot to an array that must match ``like``. Call it before any ``allocate``."""
        if given.shape != like.shape:
            raise ValueError(f"{name} has shape {given.shape}, but must have shape {like.shape}")
        if given.dtype is not like.dtype and not (any_float and given.dtype.is_float):
            raise TypeError(f"{name} has dtype {given.dtype}, but must have dtype {like.dtype}")
        if given.device is not like.device:
            raise ValueError(f"{name} is on {given.device}, but must be on {like.device}")
        return self._give(given, name)

    def allocate(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1

    def scratch(self, shape: Shape, dtype: DType | None = None) -> int:
        """The slot of a temporary array, by default in the type that the kernel computes in.

        No kernel stores wide integers, so a copy of labels has that type too.
        """
        if dtype is None or dtype.is_index:
            dtype = DType(self.precision.name)
        strides = c_strides(shape, dtype.size)
        return self.allocate(self.results[0]._replace(dtype=dtype, shape=shape, strides=strides))

    def temporary(self, shape: Shape, dtype: DType | None = None) -> Operand:
        """A new ``scratch`` array as an operand, which is broadcast along its axes of length 1."""
        slot = self.scratch(shape, dtype)
        spec = self.specs[slot]
        steps = zip(shape, spec.strides, strict=True)
        return Operand(slot, spec.dtype, tuple(0 if size == 1 else step for size, step in steps))

    def operand(self, leaf: int, slot: int | None = None, piece: int | None = None) -> Operand:
        """How ``leaf`` walks its own array, or the one in ``slot``, over the result's shape."""
        slot = self.trace.graph.leaves[leaf].array if slot is None else slot
        spec = self.specs[slot]
        walk = Walk(spec.shape, spec.strides)
        if leaf < len(self.leaves):
            walk = self.shapes.walk(leaf, walk, piece)
        walk = walk.broadcast_to(self.shape)
        return Operand(slot, spec.dtype, walk.strides, walk.offset)

    def whole(self, slot: int) -> Operand:
        spec = self.specs[slot]
        return Operand(slot, spec.dtype, spec.strides)

    def dense(self, leaf: int) -> Walk:
        """The shape of the array that ``leaf`` reads, with row-major strides in elements."""
        shape = self.arrays[self.leaves[leaf].array].shape
        return Walk(shape, c_strides(shape, 1))

    def hoist(self, lowered: Lowered, layout: Layout) -> tuple[list[Command], Lowered, Layout]:
        """Split off the work that depends only on broadcast operands, such as ``1 / sqrt(var)``.

        Gives the commands that do it once per value, and the program and layout that remain.
        """
        axes = range(len(layout.shape))
        masks = tuple(sum(1 << a for a in axes if each.strides[a]) for each in layout.inputs)
        *ahead, main = hoist(lowered.program, masks, (1 << len(axes)) - 1)
        if not ahead or len(main.inputs) > max(len(masks), MAX_ARRAYS):
            return [], lowered, layout
        commands, operands = [], list(layout.inputs)
        for program, inputs, mask in ahead:
            shape = tuple(layout.shape[a] if mask >> a & 1 else 1 for a in axes)
            outputs = tuple(self.whole(self.scratch(shape)) for _ in program.outputs)
            small = collapse(Layout(shape, tuple(operands[n] for n in inputs), outputs))
            commands.append(self.generated(lowered._replace(program=program), small))
            spread = Walk(shape, outputs[0].strides).broadcast_to(layout.shape).strides
            operands += [output._replace(strides=spread) for output in outputs]
        rest = layout._replace(inputs=tuple(operands[n] for n in main.inputs))
        return commands, lowered._replace(program=main.program), rest

    def generated(
        self, lowered: Lowered, layout: Layout, parts: int = 1, *, compensated: bool = False
    ) -> Command:
        """A launch of a generated kernel. ``Task`` says what ``parts`` and ``compensated`` mean."""
        threads, compensated = self.model.library.threads, compensated and bool(layout.sums)
        task = Task(lowered.program, layout, parts, threads, None, compensated)
        return Command(self.backend, task, lowered.scalars.pack)

    def copy(self, shape: Shape, source: Operand, target: Operand) -> Command:
        """Copy an array. Floats may change their dtype on the way."""
        kind = Kind.REAL if target.dtype.is_float else Kind.BITS
        if kind is Kind.BITS:
            source, target = (each._replace(dtype=DType.UINT8) for each in (source, target))
        layout = collapse(Layout(shape, (source,), (target,)))
        return self.generated(adding(self.precision, 1, 1, kind), layout)

    def recipe(self, results: list[int], commands: list[Command], is_tuple: bool) -> Recipe:
        if self.request.blend is not None and self.specs[results[0]].dtype.is_quantized:
            raise TypeError(
                f"blend= needs a float result, but that of {self.definition.name} is not"
            )
        if self.request.blend is not None and self.choice.name != "cudnn":
            commands = [self._blending(command, results) for command in commands]
        packers = [command.scalars for command in commands]
        if 0 in self.shape or not commands:
            packers.append(self.trace.forward.scalars.pack)
        return Recipe(
            self.device, self.choice, self.specs, self.names, results, commands, packers, is_tuple
        )

    def _blending(self, command: Command, results: Sequence[int]) -> Command:
        """``command``, with each result that it writes blended into what is there."""
        layout, reads, precision = command.task.layout, bool(self.request.blend), self.precision
        outputs = tuple(n for n, output in enumerate(layout.outputs) if output.slot in results)
        if not outputs:
            return command
        old = tuple(layout.outputs[n] for n in outputs if reads)
        program = blended(command.task.program, outputs, reads)
        task = command.task._replace(
            program=program, layout=layout._replace(inputs=layout.inputs + old)
        )
        pack = struct.Struct("=2I" if precision.width == 32 else "=2Q").pack

        def scalars(numbers: Sequence[float]) -> bytes:
            own = command.scalars(numbers)
            assert isinstance(own, bytes)
            return own + pack(*map(precision.to_bits, numbers[-2:]))

        return Command(command.backend, task, scalars)


def check_tuple(formula: str, name: str, results: int, given: int | None) -> None:
    """``given`` is the length of ``out`` or ``dy``, or None if that is no tuple."""
    if given != results:
        found = "an array or a number" if given is None else f"a tuple of {given}"
        raise TypeError(
            f"{formula} returns a tuple of {results}, so {name} must be a tuple with an array or "
            f"None for each; got {found}"
        )


def check_number_as_dy(shape: Shape) -> None:
    """Refuse a number as the dy of a result of this shape, unless the result has one element."""
    if math.prod(shape) != 1:
        raise TypeError(
            f"dy must be an array of the result's shape, {shape}, because a number is only "
            "enough for a result with one element; pass dy * ones_like(result)"
        )


def dense_like(model: Spec, shape: Shape, dtype: DType) -> Spec:
    """A dense array of ``shape``, whose axes lie in memory in the same order as ``model``'s."""
    steps = Walk(model.shape, model.strides).broadcast_to(shape).strides[-len(shape) :]
    order = list(range(len(shape)))
    movable = [axis for axis in order if steps[axis]]
    for place, axis in zip(movable, sorted(movable, key=lambda a: -abs(steps[a])), strict=True):
        order[place] = axis
    sizes, size = [max(shape[axis], 1) for axis in order], model.dtype.size
    # A dense model's strides are kept whole: torch tells channels_last by axes of length 1 too.
    if model.shape == shape and 0 not in shape and all(step > 0 for step in model.strides):
        aligned = all(step % size == 0 for step in model.strides)
        if aligned and is_contiguous(sizes, [model.strides[axis] for axis in order], size):
            strides = tuple(step // size * dtype.size for step in model.strides)
            return model if dtype is model.dtype else model._replace(dtype=dtype, strides=strides)
    packed = {axis: dtype.size * math.prod(sizes[place + 1 :]) for place, axis in enumerate(order)}
    return model._replace(
        dtype=dtype, shape=shape, strides=tuple(packed[a] for a in range(len(shape)))
    )
