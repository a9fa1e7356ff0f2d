"""The one primitive that stands for every op, and its rule for each of JAX's transforms.

A call is first reduced to plain broadcasting. Its batching rule then only adds an axis in front.
Its derivative is the same primitive for the op's tangent, and its transpose that for the pullback.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from cudnn_act.arrays.jax_arrays import borrowed, is_sharded
from cudnn_act.calls.derived import Tangent
from cudnn_act.calls.operation import Operation, Values
from cudnn_act.frameworks.broadcasting import (
    Broadcasting,
    common_shape,
    on_batch,
    pullback_of,
    summed_to,
)
from cudnn_act.frameworks.jax import lowering
from cudnn_act.frameworks.jax.types import JAX, as_gradient, result_types, varying_alike
from cudnn_act.frameworks.template import CallTemplate, Hole


@dataclass(unsafe_hash=True, repr=False)
class _Parameter(CallTemplate):
    """The primitive's one parameter. JAX compiles calls with equal parameters only once."""

    #: The arguments as text, which tells apart values that compare equal, such as 0.0 and -0.0.
    spelling: str = ""
    #: Whether it is a ``Tangent``, whose tangents have the shapes of the arguments beside them.
    is_tangent: bool = False

    def places(self, arrays: Sequence[object], otherwise: object) -> Values:
        """One value per argument: the next of ``arrays`` for an array, and else ``otherwise``."""
        remaining = iter(arrays)
        return tuple(next(remaining) if v is Hole.ARRAY else otherwise for v in self.arguments)

    def __repr__(self) -> str:
        return self.operation.name


def bind(
    operation: Operation, values: Values, backend: str | None, *, is_tangent: bool = False
) -> list[Any]:
    """The results of a call whose arrays are all JAX's."""
    reduced = Broadcasting(JAX, operation, values)
    operation.check(JAX.abstracted(values))  # or a bad number would only fail inside XLA
    template = tuple(Hole.ARRAY if isinstance(v, jax.Array) else v for v in reduced.values)
    arrays = [value for value in reduced.values if isinstance(value, jax.Array)]
    call = _Parameter(
        reduced.operation, template, backend, (), reduced.trace.is_tuple, repr(template), is_tangent
    )
    return _apply(arrays, call)


def _apply(arrays: Sequence[object], call: _Parameter) -> list[Any]:
    return list(_PRIMITIVE.bind(*varying_alike(arrays), call=call))


def _as_arrays(given: Sequence[object]) -> list[jax.Array]:
    """JAX hands a constant to a rule as a NumPy array or a number."""
    return list(map(jnp.asarray, given))


def _at_once(*given: object, call: _Parameter) -> list[object]:
    arrays = _as_arrays(given)
    if any(map(is_sharded, arrays)):  # compile the call by itself, as JAX does with its own ops
        return list(xla.apply_primitive(_PRIMITIVE, *arrays, call=call))
    return list(call.run(call.fill(arrays)))


def _abstract(*arrays: Any, call: _Parameter) -> list[Any]:
    trace, shapes, _ = call.operation.infer(JAX.abstracted(call.fill(arrays)))
    for dtype in trace.dtypes:
        if jax.dtypes.canonicalize_dtype(dtype.numpy) != dtype.numpy:
            raise TypeError(f"{call} gives {dtype}, for which JAX needs jax_enable_x64")
    results = result_types(call.operation.name, shapes, arrays, common_shape(trace, arrays))
    return [
        each.update(dtype=dtype.numpy) for each, dtype in zip(results, trace.dtypes, strict=True)
    ]


def _lower(context: Any, *operands: Any, call: _Parameter) -> Any:
    trace = JAX.trace(call.operation, call.fill(context.avals_in))
    callback = functools.partial(_run, call)
    return lowering.lower(context, operands, callback, common_shape(trace, context.avals_in))


def _run(call: _Parameter, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
    with borrowed(context, [*inputs, *outputs]) as buffers:
        call.run(call.fill(buffers), buffers[len(inputs) :])


def _tangents(primals: Sequence[Any], rates: Sequence[Any], *, call: _Parameter) -> Any:
    results, values = _PRIMITIVE.bind(*primals, call=call), call.fill(_as_arrays(primals))
    kept = tuple(n for n, each in enumerate(results) if jnp.issubdtype(each.dtype, np.floating))
    known = [None if isinstance(rate, ad.Zero) else jnp.asarray(rate) for rate in rates]
    tangent = call.operation.derived(Tangent, kept if call.is_tuple else None)
    arguments = values + call.places(known, None)
    moved = iter(bind(tangent, arguments, call.backend, is_tangent=True) if kept else ())
    return results, [
        next(moved) if n in kept else ad.Zero(jax.typeof(each).to_tangent_aval())
        for n, each in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: _Parameter) -> list[Any]:
    """JAX asks this of a call that is linear in some arrays. Their values then do not matter."""
    linear = [ad.is_undefined_primal(array) for array in arrays]
    kept = tuple(n for n, each in enumerate(cotangents) if not isinstance(each, ad.Zero))
    if not kept:
        return [None] * len(arrays)
    positions = tuple(n for n, flag in enumerate(call.places(linear, False)) if flag)
    given = [a.aval if flag else jnp.asarray(a) for a, flag in zip(arrays, linear, strict=True)]
    pullback = pullback_of(JAX, call.operation, call.fill(given), kept, positions)
    # A reduction's transpose spreads over its operand's shape, which some array has to tell it.
    needs_shapes = not call.is_tangent and JAX.trace(call.operation, call.fill(given)).reduces
    blank: Any = ad.zeros_like_aval if needs_shapes else JAX.blank
    known = [blank(a) if flag else a for a, flag in zip(given, linear, strict=True)]
    dys = tuple(jnp.asarray(cotangents[n]) for n in kept)
    shares = iter(bind(pullback, call.fill(known) + dys, call.backend))
    return [
        _gradient(next(shares), a) if flag else None for a, flag in zip(given, linear, strict=True)
    ]


def _gradient(share: Any, like: Any) -> Any:
    """A share without axes is a zero, for an array that a formula which reduces has ignored."""
    spread = summed_to(share, like.shape) if share.ndim else jnp.broadcast_to(share, like.shape)
    return as_gradient(spread, like)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: _Parameter) -> Any:
    def run(values: Values) -> list[Any]:
        return _apply([value for value in values if isinstance(value, jax.Array)], call)

    places = cast("Sequence[int | None]", call.places(axes, None))
    return on_batch(JAX, call.operation, call.fill(_as_arrays(arrays)), places, run)


_PRIMITIVE = Primitive("cudnn_act")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_at_once)
_PRIMITIVE.def_abstract_eval(_abstract)
lowering.register(_PRIMITIVE, _lower)
ad.primitive_jvps[_PRIMITIVE] = _tangents
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
