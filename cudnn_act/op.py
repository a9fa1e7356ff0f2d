"""``ca.Op``: a formula that can be called, differentiated, bound and explained."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from cudnn_act.arrays.base import Detour, Shape, View
from cudnn_act.arrays.torch_compiler import untraced
from cudnn_act.calls.arguments import gather, refuse_copies, view_of
from cudnn_act.calls.backward import plan_backward
from cudnn_act.calls.definition import NUMBER, Definition
from cudnn_act.calls.forward import plan_forward
from cudnn_act.calls.recipe import Recipe, as_floats
from cudnn_act.calls.shortcuts import Shortcuts
from cudnn_act.calls.uses import Separated, uses
from cudnn_act.formula.graph import NeedsConstant
from cudnn_act.locks import BUILDING, Memo
from cudnn_act.plan import Explanation, Plan


class Op:
    """A built-in op or a ``@fuse`` function.

    Call it as ``op(*arrays, **parameters, out=None, stream=None, backend=None)``.
    """

    __name__: str
    __qualname__: str

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.formula, updated=())
        self.__name__ = definition.name
        self._definition = definition
        self._names = definition.names
        self._recipes: Memo[object, Recipe] = Memo(256)
        self._shortcuts = Shortcuts(256)

    @untraced
    def __call__(
        self,
        /,
        *args: Any,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> Any:
        # `arguments` and `_forward` in line: two more frames would be a third of a replay's time.
        tail = None if kwargs else self._definition.tails.get(len(args))
        values = self._definition.arguments(args, kwargs) if tail is None else args + tail
        result = self._shortcuts.repeat((backend, *values, out), stream, None)
        return self._forward_in_full(values, out, stream, backend) if result is None else result

    @untraced
    def backward(
        self,
        dy: Any,
        /,
        *args: Any,
        wrt: str | tuple[str, ...] | None = None,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """The gradient for the first array, given ``dy`` and the arguments of the forward call.

        ``wrt`` names another input, or a tuple of them for a tuple of gradients; ``out`` has the
        same form. Each gradient has its input's shape and dtype. The inputs must be the original
        ones, not overwritten in place.

        >>> ca.relu.backward(np.array([5.0, 5.0]), np.array([-1.0, 2.0]))
        array([0., 5.])
        """
        values = self._definition.arguments(args, kwargs)
        return self._backward(dy, values, wrt, out, stream, backend)

    @untraced
    def bind(
        self,
        /,
        *args: Any,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> Plan:
        """Check, compile and configure this call once, without touching ``out``."""
        values = self._definition.arguments(args, kwargs)
        found = self._without_running("bind", values, out, backend)
        refuse_copies(self._definition, values)
        return Plan(*found, out, stream)

    @untraced
    def explain(
        self,
        /,
        *args: Any,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
        **kwargs: Any,
    ) -> Explanation:
        """Say how this call would run, and run nothing.

        With host arrays and ``backend="cuda"`` or ``"opencl"`` it gives the source that their
        layout would get there, and needs no device.

        >>> ca.celu.explain(np.zeros(1000, np.float32)).bytes
        8000
        """
        recipe = self._dry_run(self._definition.arguments(args, kwargs), out, backend)
        (step,) = recipe.steps
        return Explanation(*recipe.choice, step.source(), step.bytes, step.flops)

    def _dry_run(self, values: Sequence[Any], out: Any = None, backend: object = None) -> Recipe:
        recipe, _, numbers = self._without_running("explain", values, out, backend)
        recipe.validate(as_floats(numbers))
        return recipe

    def _uses(self, values: Sequence[Any]) -> list[tuple[int, Shape | None]]:
        return uses(self._definition, values)

    def _separated(self, placements: int) -> Op:
        return Op(Separated(self._definition, placements))

    @untraced
    def _forward(
        self,
        values: Sequence[Any],
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
        native: object = None,
    ) -> Any:
        if (result := self._shortcuts.repeat((backend, *values, out), stream, native)) is not None:
            return result
        return self._forward_in_full(values, out, stream, backend, native)

    def _forward_in_full(
        self,
        values: Sequence[Any],
        out: Any,
        stream: object,
        backend: str | None,
        native: object = None,
    ) -> Any:
        try:
            recipe, views, numbers = self._look_up(values, out, backend, False)
        except Detour as detour:
            route = detour.route
        else:
            (result,) = recipe.run(views, numbers, stream, native)
            self._shortcuts.learn((backend, *values, out), recipe, views, numbers)
            return out if out is not None else result if views else result[()]
        return route.forward(self, values, {"out": out, "stream": stream, "backend": backend})

    def _look_up(
        self, values: Sequence[Any], out: Any, backend: object, dry: bool
    ) -> tuple[Recipe, list[View], list[Any]]:
        arguments, views, numbers = gather(self._definition, values)
        target = None
        if out is not None:
            views.append(view := view_of(out, "out", True))
            target = view[1]
        key = (*arguments, target, backend, dry)
        recipe = self._recipes.get(key) or self._plan(
            key, plan_forward, arguments, target, backend, dry
        )
        return (recipe, views, numbers) if recipe else self._look_up(values, out, backend, dry)

    def _without_running(
        self, member: str, values: Sequence[Any], out: Any, backend: object
    ) -> tuple[Recipe, list[View], list[Any]]:
        try:
            return self._look_up(values, out, backend, member == "explain")
        except Detour as detour:
            raise ValueError(f"{member} cannot be used with {detour.route.arrays}") from None

    @untraced
    def _backward(
        self,
        dy: Any,
        values: Sequence[Any],
        wrt: str | tuple[str, ...] | None = None,
        out: Any = None,
        stream: object = None,
        backend: str | None = None,
        y: Any = None,
        native: object = None,
    ) -> Any:
        call = (backend, wrt, *values, dy, y, out)
        if (result := self._shortcuts.repeat(call, stream, native)) is not None:
            return result
        names, outs = _targets(wrt, out)
        try:
            arguments, views, numbers = gather(self._definition, values)
            extra = [view_of(dy, "dy"), None if y is None else view_of(y, "y")]
            extra += [None if each is None else view_of(each, "out", True) for each in outs]
        except Detour as detour:
            route = detour.route
        else:
            specs = tuple([view and view[1] for view in extra])
            key = (*arguments, specs, backend, names)
            recipe = self._recipes.get(key) or self._plan(
                key, plan_backward, arguments, specs[:2], names, specs[2:], backend
            )
            if recipe is None:
                return self._backward(dy, values, wrt, out, stream, backend, y, native)
            views += [view for view in extra if view]
            made = recipe.run(views, numbers, stream, native)
            self._shortcuts.learn(call, recipe, views, numbers)
            results = [
                new if given is None else given for new, given in zip(made, outs, strict=True)
            ]
            return tuple(results) if isinstance(wrt, tuple | list) else results[0]
        options = {"wrt": wrt, "out": out, "stream": stream, "backend": backend}
        return route.backward(self, dy, values, options)

    def _forget(self) -> None:
        """Drop what was decided about earlier calls, as after a backend is tuned anew."""
        self._recipes.clear()
        self._shortcuts.clear()

    def _plan(
        self, key: object, planner: Callable[..., Recipe], arguments: list[Any], *rest: object
    ) -> Recipe | None:
        """Make a recipe. None means that a number selects a variant: start the call over."""
        with BUILDING:
            try:
                return self._recipes.remember(key, planner(self._definition, arguments, *rest))
            except NeedsConstant as signal:
                positions = [n for n, argument in enumerate(arguments) if argument is NUMBER]
                for slot in signal.slots:
                    self._definition.static[positions[slot]] = True
                return None

    @property
    def __signature__(self) -> inspect.Signature:
        own = self._definition.signature.parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in own]
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in ("out", "stream", "backend")
        ]
        return inspect.Signature(bare + options)

    def __get__(self, instance: object, owner: type | None = None) -> Op:
        """Having this makes ``help`` show an op as a function, with its signature."""
        return self

    def __repr__(self) -> str:
        return f"<ca.Op {self.__name__}({', '.join(self._names)})>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        formula = self._definition.formula
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        if found is not self:
            return fuse, (formula,)
        if self.__module__ != "__main__":
            return str(self.__qualname__)
        # Another process has another __main__, so cloudpickle has to ship the function itself.
        # Plain pickle looks it up by name, and that name now belongs to this op.
        if isinstance(formula, types.FunctionType):
            formula.__qualname__ = f"{self.__qualname__}.__wrapped__"
        return fuse, (formula,)


def _targets(wrt: object, out: Any) -> tuple[tuple[str | None, ...], Sequence[Any]]:
    """``wrt`` and ``out`` as sequences of one length."""
    if wrt is None or isinstance(wrt, str):
        return (wrt,), (out,)
    if not (isinstance(wrt, tuple | list) and wrt and all(isinstance(n, str) for n in wrt)):
        raise TypeError(f"wrt must be an input's name or a tuple of names, got {wrt!r}")
    if out is not None and not (isinstance(out, tuple | list) and len(out) == len(wrt)):
        raise TypeError(f"out must be a tuple with an array or None for each of {tuple(wrt)}")
    return tuple(wrt), out or (None,) * len(wrt)


def fuse(function: Callable[..., Any]) -> Op:
    """Turn a function of ops, operators and arrays into one kernel, with its gradient.

    Each argument is an array or a number, by what the call passes. Arrays broadcast as in NumPy,
    and numbers are kernel arguments, so a new value compiles nothing. Strings, bools, ``None``
    and axes select a variant. The function is traced once per variant, and a number that it
    takes from an enclosing scope is fixed at that time.

    >>> @ca.fuse
    ... def block(x, bias, skip):
    ...     return ca.relu(x + bias) + skip
    >>> block(np.array([-3.0, 1.0]), 1.0, np.array([10.0, 20.0]))
    array([10., 22.])
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {function!r}")
    return function if isinstance(function, Op) else Op(Definition(function))
