"""The inside of an op. Descriptors, layers and frameworks all call ``Operation``.

Its methods take ``values``: one argument for each of the op's parameters, defaults filled in.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from cudnn_act.arrays.base import NeedsFrontend
from cudnn_act.calls import cudnn
from cudnn_act.calls.arguments import Abstract, Arguments, as_axes, as_labels, is_integers, stand_in
from cudnn_act.calls.backward import plan_backward
from cudnn_act.calls.call import Call, Request
from cudnn_act.calls.definition import Definition
from cudnn_act.calls.derived import KeepingDims
from cudnn_act.calls.forward import plan_forward
from cudnn_act.calls.planning import PlanCache
from cudnn_act.calls.replay import Replays
from cudnn_act.calls.runner import Recipe, Runner, as_floats, compiled, evaluate
from cudnn_act.calls.trace import Inferred, Trace
from cudnn_act.devices.base import StreamLike, check_stream
from cudnn_act.errors import shown
from cudnn_act.formula.graph import ArrayAsAxisError, Value
from cudnn_act.formula.reductions import AxisTuple
from cudnn_act.support.caches import Memo
from cudnn_act.support.owner import Owner

Values: TypeAlias = tuple[object, ...]
#: An input's name, None for the first array, or a tuple of names for a tuple of gradients.
Wrt: TypeAlias = str | tuple[str, ...] | None
#: ``(a, b)`` for ``out = a * result + b * out``.
Blend: TypeAlias = tuple[float, float] | None


class Options(NamedTuple):
    out: object = None
    stream: StreamLike | None = None
    backend: str | None = None


class Frontend(Protocol):
    """Takes over the calls on arrays that are more than memory, such as tensors in autograd."""

    #: Names those arrays, to complete the message "bind cannot be used with ...".
    ARRAYS: str

    def forward(self, operation: Operation, values: Values, options: Options) -> Any: ...

    def backward(
        self, operation: Operation, dy: object, values: Values, wrt: Wrt, options: Options
    ) -> Any: ...


#: By the name in a ``NeedsFrontend``, a function that loads that frontend.
FRONTENDS: dict[str, Callable[[], Frontend]] = {}
#: By the type of a call's first argument, a frontend's way to take a call that has no options. It
#: gives the result, or None to decline. This spares describing the arrays in vain.
CLAIMS: dict[type, Callable[[Operation, Values], Any]] = {}

#: Calls share their requests, because a look-up is quicker than making a named tuple.
_request = functools.lru_cache(maxsize=256)(Request)
_SEQUENCES = (tuple, list, range)
_TRACE: Callable[[Call], Trace] = operator.attrgetter("trace")


def _compile_forward(call: Call) -> Runner:
    return compiled(plan_forward(call))


def _compile_backward(call: Call) -> Runner:
    return compiled(plan_backward(call))


class Operation:
    """``origin`` is for pickling: a function and its arguments, which give this operation again."""

    def __init__(
        self, definition: Definition, origin: tuple[Callable[..., object], Values]
    ) -> None:
        self.definition = definition
        self.name, self.names = definition.name, definition.names
        self.replays = Replays()
        self._origin = origin
        self._cache = PlanCache(definition)
        self._derived: dict[object, Operation] = {}
        #: For each variant of a call, the positions of the tuples that it uses as axes.
        self._axis_positions: Memo[object, frozenset[int]] = Memo(64)

    def forward(
        self,
        values: Values,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        blend: Blend = None,
        descriptor: Owner[int] | None = None,
        may_replay: bool = True,
    ) -> Any:
        """The result. If cuDNN runs the call it uses ``descriptor``, or else a shared one."""
        if stream is not None:
            check_stream(stream)
        if may_replay:
            result = self.replays.run(stream, descriptor, backend, blend, values, out)
            if result is not None:
                return result
        values = self.with_axes(values)
        is_bare = out is None and stream is None and backend is None and blend is None
        claim = CLAIMS.get(type(values[0])) if is_bare and values else None
        if claim and (result := claim(self, values)) is not None:
            return result
        try:
            arguments, request = self._gather(values, out, backend, blend)
        except NeedsFrontend as signal:
            frontend = self._frontend(signal)
            return _scaled(frontend.forward(self, values, Options(out, stream, backend)), blend)
        runner = self._cache.find(_compile_forward, request, arguments)
        scalars = runner.check(arguments)
        self.replays.note((backend, blend, values, out), runner, arguments)
        result = runner.launch(scalars, arguments.pointers, arguments.arrays, stream, descriptor)
        return result if out is None else as_given(out, result)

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
        result = self.replays.run(stream, descriptor, backend, blend, values, dy, y, out, wrt)
        if result is not None:
            return result
        several, names, outs = _targets(wrt, out)
        values = self.with_axes(values)
        try:
            # A tuple is one dy per result only if the formula returns a tuple. Else it is an array.
            dys = dy if isinstance(dy, tuple | list) and self.trace(values).is_tuple else None
            added = [("dy", dy)] if dys is None else [("each dy", each) for each in dys]
            added += [("y", y), *[("out", each) for each in outs]]
            arguments = Arguments(self.name, self.names, values, added)
        except NeedsFrontend as signal:
            frontend, options = self._frontend(signal), Options(out, stream, backend)
            wrt = tuple(map(str, names)) if several else names[0]
            return _scaled(frontend.backward(self, dy, values, wrt, options), blend)
        native = self.definition.native
        alpha = cudnn.deciding_alpha(native, arguments.numbers, backend, y is not None)
        reads_out = blend and _blending(blend, arguments, *outs)
        request = _request(backend, reads_out, dys is not None, names, several, alpha)
        runner = self._cache.find(_compile_backward, request, arguments)
        scalars = runner.check(arguments)
        self.replays.note((backend, blend, values, dy, y, out, wrt), runner, arguments)
        result = runner.launch(scalars, arguments.pointers, arguments.arrays, stream, descriptor)
        return result if out is None else as_given(out, result)

    def prepare(
        self, values: Values, out: object, backend: str | None, blend: Blend
    ) -> tuple[Runner, Arguments]:
        """Compile a forward call, without running it."""
        arguments, request = self._in_memory("bind", values, out, backend, blend)
        return self._cache.find(_compile_forward, request, arguments), arguments

    def recipe(
        self, values: Values, out: object = None, backend: str | None = None, blend: Blend = None
    ) -> Recipe:
        """Check a forward call and say how it would run. Its arrays may be ``Abstract``."""
        arguments, request = self._in_memory("explain", values, out, backend, blend)
        recipe = self._cache.find(plan_forward, request._replace(dry=True), arguments)
        evaluate(recipe.packers, as_floats(arguments.numbers))
        return recipe

    def trace(self, values: Values) -> Trace:
        """The formula's graph for these arguments, whatever the shapes of their arrays."""
        return self._cache.find(_TRACE, _request(), self._shapeless(values))

    def check(self, values: Values) -> None:
        """Raise the error that a call would raise for a bad number, such as ``alpha=nan``."""
        floats = as_floats(self._shapeless(values).numbers)
        evaluate([self.trace(values).forward.scalars.pack], floats)

    def infer(self, values: Values) -> Inferred:
        """The shapes of the results, for arguments whose arrays are ``Abstract``."""
        return self.trace(values).infer([v.shape for v in values if isinstance(v, Abstract)])

    def with_axes(self, values: Values) -> Values:
        """``values``, with each tuple of integers marked that the formula uses as axes.

        Any other tuple is an array. Only a trace can tell the two apart. Labels become an array.
        """
        if (place := self.definition.labels) is not None:
            values = (*values[:place], as_labels(values[place]), *values[place + 1 :])
        for value in values:  # a plain loop, as every call that is not replayed comes here
            if isinstance(value, _SEQUENCES):
                break
        else:
            return values
        if not any(map(is_integers, values)) or Value in map(type, values):
            return values
        stand_ins = tuple(map(stand_in, values))
        pairs = zip(values, stand_ins, strict=True)
        key = tuple([(type(v), as_axes(v) if is_integers(v) else _but_floats(s)) for v, s in pairs])
        if (positions := self._axis_positions.get(key)) is None:
            positions = self._axis_positions.remember(key, self._used_as_axes(values, stand_ins))
        return tuple([_marked(v) if n in positions else v for n, v in enumerate(values)])

    def _used_as_axes(self, values: Values, stand_ins: Values) -> frozenset[int]:
        trial, found = list(stand_ins), set[int]()
        while True:
            try:
                self.trace(tuple(trial))
            except ArrayAsAxisError as error:
                n = [n for n, each in enumerate(trial) if type(each) is Abstract][error.array]
                if is_integers(values[n]):
                    trial[n] = _marked(values[n])
                    found.add(n)
                    continue
            except (TypeError, ValueError):
                pass  # the call itself will raise that
            return frozenset(found)

    def derived(self, kind: Callable[..., Definition], *details: object) -> Operation:
        """The operation of ``kind(self.definition, *details)``, for a class of ``derived.py``."""
        key = kind, *details
        if key not in self._derived:
            made = Operation(kind(self.definition, *details), (Operation.derived, (self, *key)))
            self._derived.setdefault(key, made)
        return self._derived[key]

    def forget(self) -> None:
        """Drop what was decided about earlier calls, as after a backend is tuned anew."""
        self._cache.clear()
        self.replays.clear()

    def _frontend(self, signal: NeedsFrontend) -> Frontend:
        frontend = FRONTENDS[signal.framework]()
        is_as_traced = self.definition.keepdims or isinstance(frontend, _Inlining)
        return frontend if is_as_traced else _Squeezing(frontend)

    def _shapeless(self, values: Values) -> Arguments:
        bare = [v._replace(shape=(1,) * len(v.shape)) if type(v) is Abstract else v for v in values]
        return Arguments(self.name, self.names, bare)

    def _gather(
        self, values: Values, out: object, backend: str | None, blend: Blend
    ) -> tuple[Arguments, Request]:
        outs = out if isinstance(out, (tuple, list)) else (out,)
        arguments = Arguments(self.name, self.names, values, [("out", each) for each in outs])
        reads_out = blend and _blending(blend, arguments, *outs)
        return arguments, _request(backend, reads_out, outs is out)

    def _in_memory(
        self, member: str, values: Values, out: object, backend: str | None, blend: Blend
    ) -> tuple[Arguments, Request]:
        try:
            return self._gather(self.with_axes(values), out, backend, blend)
        except NeedsFrontend as signal:
            arrays = FRONTENDS[signal.framework]().ARRAYS
            raise ValueError(f"{member} cannot be used with {arrays}") from None

    def __reduce__(self) -> tuple[Callable[..., object], Values]:
        return self._origin


def _but_floats(value: object) -> object:
    return None if type(value) is float else value


def _marked(axes: Any) -> AxisTuple:
    return AxisTuple(tuple(map(int, as_axes(axes))))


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
        raise TypeError(f"wrt must be an input's name or a tuple of names, got {shown(wrt)}")
    if out is None:
        return True, tuple(wrt), (None,) * len(wrt)
    if not (isinstance(out, tuple | list) and len(out) == len(wrt)):
        raise TypeError(f"out must be a tuple with an array or None for each of {shown(wrt)}")
    return True, tuple(wrt), out


def as_given(out: object, result: Any) -> object:
    """``result`` with the caller's own ``out`` objects. The runner may have had views of them."""
    if not isinstance(out, tuple | list):
        return out
    return tuple([new if own is None else own for own, new in zip(out, result, strict=True)])


def _scaled(result: Any, blend: Blend) -> Any:
    """No frontend takes ``out``, so there a blend only scales."""
    if blend is None:
        return result
    if blend[1]:
        raise _needs_out(blend)
    return tuple(each * blend[0] for each in result) if type(result) is tuple else result * blend[0]


class _Squeezing:
    """A framework's frontend, for an op whose result loses the axes that it reduces.

    The framework runs the op with those axes kept, and removes them with its own ``squeeze``.
    """

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self.ARRAYS = frontend, frontend.ARRAYS

    def forward(self, operation: Operation, values: Values, options: Options) -> object:
        result = self._frontend.forward(operation.derived(KeepingDims), values, options)
        return result.squeeze(tuple(self._trace(operation, values).whole_axes))

    def backward(
        self, operation: Operation, dy: Any, values: Values, wrt: Wrt, options: Options
    ) -> object:
        dy = np.asarray(dy, float) if isinstance(dy, _SEQUENCES) else dy
        if given := getattr(dy, "ndim", 0):
            trace = self._trace(operation, values)
            axes, (rank,) = trace.whole_axes, trace.result_ranks
            if given != rank - len(axes):
                raise ValueError(f"dy has {given} axes, but the result has {rank - len(axes)}")
            dy = dy[tuple(None if axis in axes else slice(None) for axis in range(-rank, 0))]
        return self._frontend.backward(operation.derived(KeepingDims), dy, values, wrt, options)

    @staticmethod
    def _trace(operation: Operation, values: Values) -> Trace:
        return operation.trace(tuple(map(stand_in, values)))


class _Inlining:
    """The frontend of traced values: inside ``@fuse``, a call adds its formula to the graph."""

    ARRAYS = "traced values; call it on arrays, outside the fused function"

    def forward(self, operation: Operation, values: Values, options: Options) -> object:
        for name, option in options._asdict().items():
            if option is not None:
                raise TypeError(f"{name}= has no meaning inside @fuse; pass it to the outer call")
        return operation.definition.inline(values)

    def backward(
        self, operation: Operation, dy: object, values: Values, wrt: Wrt, options: Options
    ) -> object:
        raise TypeError("backward cannot be used inside @fuse; call the fused function's backward")


FRONTENDS["fuse"] = _Inlining
