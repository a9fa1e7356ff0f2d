"""``ca.Op``: a formula that can be called, differentiated, bound and explained."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, overload

from cudnn_act import plan
from cudnn_act.arrays.untraced import untraced
from cudnn_act.calls.definition import Definition, PythonFunction
from cudnn_act.calls.derived import CustomDerivative, Packed, Partial
from cudnn_act.calls.operation import Operation, Wrt
from cudnn_act.devices.base import StreamLike
from cudnn_act.errors import shown
from cudnn_act.plan import Explanation, Plan

__all__ = ["Op", "fuse", "operation_of", "packed"]

#: Every op by its serial number, which a compiler can hold as a constant.
BY_SERIAL: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()
_SERIALS = map(str, itertools.count())
_LATER = ...  # the function that a decorator with arguments is given next


class _ShownAsFunction(type):
    """``help`` shows an object with its signature if its class seems to have ``__get__``.

    A real one would keep torch 2.11 from compiling a module that has an op as an attribute.
    """

    def __getattr__(cls, name: str) -> None:
        if name != "__get__":
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")


class Op(metaclass=_ShownAsFunction):
    """A built-in op or a ``@fuse`` function.

    Call it as ``op(*arrays, **parameters, out=None, stream=None, backend=None)``.
    """

    __name__: str
    __qualname__: str

    def __init__(self, function: PythonFunction, definition: Definition | None = None) -> None:
        """It takes the arguments of ``function``, and computes that or else ``definition``."""
        functools.update_wrapper(self, function.formula, updated=())
        self._definition = function
        self._operation = Operation(definition or function, (operation_of, (self,)))
        self.__name__ = self._operation.name
        self._serial = next(_SERIALS)
        BY_SERIAL[self._serial] = self
        self._derivatives: dict[str | None, Op] = {}
        self._packed: dict[bool, Op] = {}
        #: For an op that was made from another, the function and the arguments that did it.
        self._origin: tuple[object, ...] | None = None

    def __call__(
        self,
        /,
        *args: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        **kwargs: object,
    ) -> Any:
        # This is `forward(arguments(args, kwargs), ...)`, with the usual case of both written out.
        # Each Python frame would add a tenth to the time of a small call.
        operation = self._operation
        rest = None if kwargs else self._definition.defaults_after.get(len(args))
        values = self._definition.arguments(args, kwargs) if rest is None else args + rest
        if stream is not None:
            return operation.forward(values, out, stream, backend)
        result = operation.replays.run(None, None, backend, None, values, out)
        if result is None:
            return operation.forward(values, out, None, backend, may_replay=False)
        return result

    @untraced
    def backward(
        self,
        dy: object,
        /,
        *args: object,
        wrt: Wrt = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        **kwargs: object,
    ) -> Any:
        """The gradient for the first array, given ``dy`` and the arguments of the forward call.

        ``wrt`` names another input, or a tuple of them for a tuple of gradients; ``out`` has the
        same form. Each gradient has its input's shape and dtype. The inputs must be the original
        ones, not overwritten in place. For a result with one element, ``dy`` may be a number.

        >>> ca.relu.backward(np.array([5.0, 5.0]), np.array([-1.0, 2.0]))
        array([0., 5.])
        """
        values = self._definition.arguments(args, kwargs)
        return self._operation.backward(dy, values, wrt, out, stream, backend)

    def derivative(self, wrt: str | None = None) -> Op:
        """The op, with the same parameters, whose value is this one's derivative at each element.

        It is the partial derivative for the first array, or for the parameter that ``wrt`` names.

        >>> ca.tanh.derivative().derivative()(np.array([0.5]))
        array([-0.72686198])
        """
        names = self._operation.names
        if wrt is not None and not (isinstance(wrt, str) and wrt in names):
            raise ValueError(
                f"wrt must be one of {self.__name__}'s parameters {names}, got {shown(wrt)}"
            )
        if wrt not in self._derivatives:
            position = None if wrt is None else names.index(wrt)
            op = Op(self._definition, Partial(self._operation.definition, position))
            op.__doc__ = f"The derivative of {self.__name__} for {wrt or 'its first array'}."
            op._origin = Op.derivative, (self, wrt)
            self._derivatives.setdefault(wrt, op)
        return self._derivatives[wrt]

    @untraced
    def bind(
        self,
        /,
        *args: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        **kwargs: object,
    ) -> Plan:
        """Check, compile and configure this call once, without touching ``out``."""
        return Plan(self._operation, self._definition.arguments(args, kwargs), out, stream, backend)

    @untraced
    def explain(
        self,
        /,
        *args: object,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
        **kwargs: object,
    ) -> Explanation:
        """Say how this call would run, and run nothing.

        With host arrays and ``backend="cuda"`` or ``"opencl"`` it gives the source that their
        layout would get there, and needs no device.

        >>> ca.celu.explain(np.zeros(1000, np.float32)).bytes
        8000
        """
        values = self._definition.arguments(args, kwargs)
        return plan.explain(self._operation.recipe(values, out, backend))

    @property
    def __signature__(self) -> inspect.Signature:
        own = self._definition.signature.parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in own]
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in ("out", "stream", "backend")
        ]
        return inspect.Signature(bare + options)

    def __repr__(self) -> str:
        return f"<ca.Op {self.__name__}({', '.join(self._operation.names)})>"

    def __reduce__(self) -> str | tuple[object, ...]:
        if self._origin is not None:
            return self._origin
        formula = self._definition.formula
        rule = (self._definition.rule,) if isinstance(self._definition, CustomDerivative) else ()
        found: object = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "?").split("."):
            found = getattr(found, part, None)
        if found is not self:
            return fuse, (formula, *rule)
        if self.__module__ != "__main__":
            return str(self.__qualname__)
        # Another process has another __main__, so cloudpickle has to ship the function itself.
        # Plain pickle looks it up by name, and that name now belongs to this op.
        if isinstance(formula, types.FunctionType):
            formula.__qualname__ = f"{self.__qualname__}.__wrapped__"
        return fuse, (formula, *rule)


def operation_of(op: Op) -> Operation:
    """The typed interface of an op, which is all that the layers above use."""
    return op._operation


@overload
def fuse(
    function: Callable[..., object], derivative: Callable[..., object] | None = None
) -> Op: ...
@overload
def fuse(*, derivative: Callable[..., object] | None) -> Callable[[Callable[..., object]], Op]: ...
@untraced
def fuse(function: Any = _LATER, derivative: Callable[..., object] | None = None) -> Any:
    """Turn a function of ops, operators and arrays into one kernel, with its gradient.

    Each argument is an array or a number, by what the call passes. Arrays broadcast as in NumPy,
    and numbers are kernel arguments, so a new value compiles nothing. Strings, bools, ``None``
    and axes select a variant. The function is traced once per variant, and a number that it
    takes from an enclosing scope is fixed at that time. It may return a tuple.

    ``derivative`` replaces the chain rule. It takes the function's arguments, and returns the
    partial derivative for the first array, or a tuple for the first few.

    >>> @ca.fuse
    ... def block(x, bias, skip):
    ...     return ca.relu(x + bias) + skip
    >>> block(np.array([-3.0, 1.0]), 1.0, np.array([10.0, 20.0]))
    array([10., 22.])
    """
    if derivative is not None and not callable(derivative):
        raise TypeError(
            f"derivative must be a function of the same arguments, got {shown(derivative)}"
        )
    if function is _LATER:
        return functools.partial(fuse, derivative=derivative)
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {shown(function)}")
    if derivative is None:
        return function if isinstance(function, Op) else Op(PythonFunction(function))
    return Op(
        CustomDerivative(
            function,
            derivative,
            function._definition.signature if isinstance(function, Op) else None,
        )
    )


@untraced
def packed(op: Op, interleaved: bool = False) -> Op:
    """For an op of a gate and an up array, the op of one array whose last axis holds both.

    They are its two halves, the gate first, or with ``interleaved`` its even and odd columns. The
    gradient is written packed as well, in one pass.

    >>> ca.packed(ca.reglu, interleaved=True)(np.array([2.0, 3.0, -1.0, 5.0]))
    array([6., 0.])
    """
    if not isinstance(op, Op) or op._definition.required < 2:
        raise TypeError(f"packed takes an op or a fused function of two arrays, got {shown(op)}")
    if not isinstance(interleaved, bool):
        raise TypeError(f"interleaved must be True or False, got {shown(interleaved)}")
    if interleaved not in op._packed:
        made = Op(Packed(op._operation.definition, op._definition.signature, interleaved))
        made._origin = packed, (op, interleaved)
        op._packed.setdefault(interleaved, made)
    return op._packed[interleaved]
