"""An op as the layers above see it: typed, and with one value for each of its parameters."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from cudnn_act.arrays.base import Detour
from cudnn_act.calls import cudnn, replay
from cudnn_act.calls.arguments import Abstract, Arguments
from cudnn_act.calls.backward import plan_backward
from cudnn_act.calls.call import Call
from cudnn_act.calls.definition import Definition
from cudnn_act.calls.derived import Pullback, Separated, Tangent
from cudnn_act.calls.forward import plan_forward
from cudnn_act.calls.inference import Inferred, infer
from cudnn_act.calls.planning import Planning
from cudnn_act.calls.recipe import Recipe
from cudnn_act.calls.runner import Runner, as_floats, evaluate, prepare
from cudnn_act.calls.trace import Trace
from cudnn_act.devices.base import StreamLike, check_stream
from cudnn_act.owner import Owner

Values: TypeAlias = tuple[object, ...]
#: An input's name, None for the first array, or a tuple of names for a tuple of gradients.
Wrt: TypeAlias = str | tuple[str, ...] | None
#: ``(a, b)`` for ``out = a * result + b * out``.
Blend: TypeAlias = tuple[float, float] | None


class Options(NamedTuple):
    out: object = None
    stream: StreamLike | None = None
    backend: str | None = None


class Route(Protocol):
    """Runs the calls whose arrays have no memory to point at, or need more than a kernel."""

    #: What these arrays are, for the message of a call that cannot take them.
    arrays: str

    def forward(self, operation: Operation, values: Values, options: Options) -> Any: ...

    def backward(
        self, operation: Operation, dy: object, values: Values, wrt: Wrt, options: Options
    ) -> Any: ...


_ROUTES: dict[str, Callable[[], Route]] = {}


def register(framework: str, load: Callable[[], Route]) -> None:
    """Have the arrays that raise ``Detour(framework)`` take a route, which is loaded on demand."""
    _ROUTES[framework] = functools.cache(load)


_TRACE: Callable[[Call], Trace] = operator.attrgetter("trace")


def _prepare_forward(call: Call) -> Runner:
    return prepare(plan_forward(call))


def _prepare_backward(call: Call) -> Runner:
    return prepare(plan_backward(call))


class Operation:
    """``origin`` is a function with its arguments that gives this operation in another process."""

    def __init__(
        self, definition: Definition, origin: tuple[Callable[..., object], Values]
    ) -> None:
        self.definition = definition
        self.name, self.names = definition.name, definition.names
        self._origin = origin
        self._planning = Planning(definition)
        self._derived: dict[object, Operation] = {}
        self._replays = replay.Replays()

    def forward(
        self,
        values: Values,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Blend = None,
        descriptor: Owner[int] | None = None,
    ) -> Any:
        """The result. ``descriptor`` is the caller's own one for cuDNN."""
        if stream is not None:
            check_stream(stream)
        found = (repeat := self._replays.repeat) and repeat(backend, blend, values, out)
        if found is None:
            try:
                arguments, request = self._gather(values, out, backend, blend)
            except Detour as detour:
                route = _ROUTES[detour.framework]()
                return _scaled(route.forward(self, values, Options(out, stream, backend)), blend)
            found = self._check(_prepare_forward, request, arguments, (backend, blend, values, out))
        elif type(found) is not list:
            return found
        (runner, scalars), pointers, arrays = found
        runner.launch(scalars, pointers, arrays, stream, descriptor)
        outline = runner.outline
        if not outline.given:  # a call on numbers gives numbers
            arrays = [array[()] for array in arrays]
        if outline.is_tuple:
            return as_given(out, [arrays[slot] for slot in outline.results])
        return arrays[outline.results[0]] if out is None else out

    def backward(
        self,
        dy: object,
        values: Values,
        wrt: Wrt = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Blend = None,
        descriptor: Owner[int] | None = None,
        y: object = None,
    ) -> Any:
        """The gradients. ``y`` is the forward result, which only cuDNN has a use for."""
        if stream is not None:
            check_stream(stream)
        found = (repeat := self._replays.repeat) and repeat(backend, blend, values, dy, y, out, wrt)
        if found is None:
            several, names, outs = _targets(wrt, out)
            try:
                # Unless the formula returns a tuple, a tuple of numbers is an array.
                dys = dy if isinstance(dy, tuple | list) and self.trace(values).is_tuple else None
                added = [("dy", dy)] if dys is None else [("each dy", each) for each in dys]
                added += [("y", y), *[("out", each) for each in outs]]
                arguments = Arguments(self.name, self.names, values, added)
            except Detour as detour:
                route, options = _ROUTES[detour.framework](), Options(out, stream, backend)
                wrt = tuple(map(str, names)) if several else names[0]
                return _scaled(route.backward(self, dy, values, wrt, options), blend)
            native = self.definition.native
            alpha = cudnn.deciding_alpha(native, arguments.numbers, backend, y is not None)
            reads = blend and _blending(blend, arguments, *outs)
            request = backend, names, reads, dys is not None, False, alpha
            call = backend, blend, values, dy, y, out, wrt
            found = self._check(_prepare_backward, request, arguments, call, several)
        elif type(found) is not list:
            return found
        (runner, scalars), pointers, arrays = found
        runner.launch(scalars, pointers, arrays, stream, descriptor)
        results = [arrays[slot] for slot in runner.outline.results]
        if wrt is None or isinstance(wrt, str):
            return results[0] if out is None else out
        return as_given(out, results)

    def _check(
        self,
        planner: Callable[[Call], Runner],
        request: Values,
        arguments: Arguments,
        call: Values,
        several: bool = False,
    ) -> list[Any]:
        """Find a call's runner and check the call, as a replay would have."""
        runner = self._planning.find(planner, request, arguments)
        scalars = runner.check(arguments)
        if runner.outline.is_replayable and arguments.arrays:
            self._replays.note(call, runner, arguments, several or runner.outline.is_tuple)
        return [(runner, scalars), arguments.pointers, arguments.arrays]

    def prepare(
        self, values: Values, out: object, backend: str | None, blend: Blend
    ) -> tuple[Runner, Arguments]:
        """Compile a forward call, without running it."""
        arguments, request = self._in_memory("bind", values, out, backend, blend)
        return self._planning.find(_prepare_forward, request, arguments), arguments

    def recipe(
        self, values: Values, out: object = None, backend: str | None = None, blend: Blend = None
    ) -> Recipe:
        """Check a forward call and say how it would run. Its arrays may be ``Abstract``."""
        arguments, request = self._in_memory("explain", values, out, backend, blend)
        recipe = self._planning.find(plan_forward, (*request, True), arguments)
        evaluate(recipe.packers, as_floats(arguments.numbers))
        return recipe

    def trace(self, values: Values) -> Trace:
        """The formula's graph for these arguments, whatever the shapes of their arrays."""
        return self._planning.find(_TRACE, (), self._shapeless(values))

    def check(self, values: Values) -> None:
        """Refuse now the numbers that a call would refuse."""
        evaluate(
            [self.trace(values).forward.scalars.pack], as_floats(self._shapeless(values).numbers)
        )

    def infer(self, values: Values) -> Inferred:
        """The shape of the result, for arguments whose arrays are ``Abstract``."""
        return infer(self.trace(values), [v.shape for v in values if isinstance(v, Abstract)])

    def tangent(self, kept: tuple[int, ...] | None = None) -> Operation:
        """The derivative in a direction. It takes the arguments, and a rate or None for each.

        Of a tuple of results it gives those ``kept``, or all.
        """
        return self.derived(Tangent, kept)

    def pullback(self, kept: tuple[int, ...], positions: tuple[int, ...]) -> Operation:
        """The gradients for the arguments at ``positions``, at each element and not yet summed.

        It takes the arguments, and a dy for each result that is ``kept``.
        """
        return self.derived(Pullback, kept, positions)

    def separated(self, placements: int) -> Operation:
        """The operation that takes each of ``infer``'s reads as an argument of its own."""
        return self.derived(Separated, placements) if placements else self

    def derived(self, kind: Callable[..., Definition], *details: object) -> Operation:
        """The one operation whose definition is ``kind(self.definition, *details)``."""
        key = kind, *details
        if key not in self._derived:
            made = Operation(kind(self.definition, *details), (Operation.derived, (self, *key)))
            self._derived.setdefault(key, made)
        return self._derived[key]

    def forget(self) -> None:
        """Drop what was decided about earlier calls, as after a backend is tuned anew."""
        self._planning.clear()
        self._replays.clear()

    def _shapeless(self, values: Values) -> Arguments:
        bare = [value._replace(shape=()) if type(value) is Abstract else value for value in values]
        return Arguments(self.name, self.names, bare)

    def _gather(
        self, values: Values, out: object, backend: str | None, blend: Blend
    ) -> tuple[Arguments, Values]:
        """The arguments of a forward call, and its ``Request`` as a plain tuple."""
        outs = out if isinstance(out, (tuple, list)) else (out,)
        arguments = Arguments(self.name, self.names, values, [("out", each) for each in outs])
        return arguments, (backend, (), blend and _blending(blend, arguments, *outs), outs is out)

    def _in_memory(
        self, member: str, values: Values, out: object, backend: str | None, blend: Blend
    ) -> tuple[Arguments, Values]:
        try:
            return self._gather(values, out, backend, blend)
        except Detour as detour:
            arrays = _ROUTES[detour.framework]().arrays
            raise ValueError(f"{member} cannot be used with {arrays}") from None

    def __reduce__(self) -> tuple[Callable[..., object], Values]:
        return self._origin


def _blending(blend: tuple[float, float], arguments: Arguments, *outs: object) -> bool:
    """Add a blend's factors to the call's numbers, and say whether it reads ``out``."""
    if blend[1] and any(out is None for out in outs):
        raise _needs_out(blend)
    arguments.numbers += blend
    return blend[1] != 0


def _needs_out(blend: Blend) -> ValueError:
    return ValueError(f"blend={blend} adds to what out holds, so it needs out=")


def _targets(wrt: object, out: object) -> tuple[bool, tuple[str | None, ...], Sequence[object]]:
    """Whether a tuple is wanted, and ``wrt`` and ``out`` as sequences of one length."""
    if wrt is None or isinstance(wrt, str):
        return False, (wrt,), (out,)
    if not (isinstance(wrt, tuple | list) and wrt and all(isinstance(n, str) for n in wrt)):
        raise TypeError(f"wrt must be an input's name or a tuple of names, got {wrt!r}")
    if out is None:
        return True, tuple(wrt), (None,) * len(wrt)
    if not (isinstance(out, tuple | list) and len(out) == len(wrt)):
        raise TypeError(f"out must be a tuple with an array or None for each of {tuple(wrt)}")
    return True, tuple(wrt), out


def as_given(out: Any, results: Sequence[object]) -> tuple[object, ...]:
    """Each of the caller's own arrays, and not the view that its adapter has made of it."""
    if out is None:
        return tuple(results)
    return tuple([new if own is None else own for own, new in zip(out, results, strict=True)])


def _scaled(result: Any, blend: Blend) -> Any:
    """No route takes ``out``, so there a blend only scales."""
    if blend is None:
        return result
    if blend[1]:
        raise _needs_out(blend)
    return tuple(each * blend[0] for each in result) if type(result) is tuple else result * blend[0]


class _Inline:
    """Inside ``@fuse``, a call adds its formula to the graph being traced."""

    arrays = "traced values; call it on arrays, outside the fused function"

    def forward(self, operation: Operation, values: Values, options: Options) -> object:
        for name, option in options._asdict().items():
            if option is not None:
                raise TypeError(f"{name}= has no meaning inside @fuse; pass it to the outer call")
        return operation.definition.inline(values)

    def backward(
        self, operation: Operation, dy: object, values: Values, wrt: Wrt, options: Options
    ) -> object:
        raise TypeError("backward cannot be used inside @fuse; call the fused function's backward")


register("fuse", _Inline)
