"""The types of results and gradients, which in JAX also say how an array lies on a mesh.

A mesh of devices has three kinds of axis. A type says how its array is sharded over the *explicit*
ones. Inside ``shard_map`` it says over which *manual* ones the array varies, that is, may differ
from device to device. It says nothing of *auto* axes, which XLA decides when it compiles.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import numpy as jnp

from cudnn_act.calls.arguments import Abstract
from cudnn_act.frameworks.broadcasting import CommonShape, Framework
from cudnn_act.support import dtypes
from cudnn_act.support.sizes import Shape


class _Arrays(Framework):
    xp = jnp

    def describe(self, value: Any) -> Abstract | None:
        if not isinstance(value, jax.Array | jax.core.ShapedArray):
            return None
        return Abstract(value.shape, dtypes.from_numpy(value.dtype))

    def blank(self, array: Any) -> object:
        return jnp.zeros((), array.dtype)

    def converted(self, array: Any, like: Any) -> Any:
        return as_gradient(array, jax.typeof(like))

    def moved_back(self, gradient: Any, move: Shape | slice, shape: Shape) -> Any:
        if not isinstance(move, slice) or move.step:
            return super().moved_back(gradient, move, shape)
        # Stacking the halves and reshaping would lose a sharding of the last axis.
        halves = [gradient, jnp.zeros_like(gradient)]
        return jnp.concatenate(halves[::-1] if move.start else halves, -1).reshape(shape)


JAX = _Arrays()


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """The arrays, each cast to vary over every manual axis over which any of them does.

    The cast moves no data. Its transpose sums a replicated array's gradient over the devices.
    """
    axes = frozenset[str]().union(*map(_varying, arrays))
    return [jax.lax.pcast(a, _in_order(axes - _varying(a)), to="varying") for a in arrays]


def result_types(
    name: str, shapes: Sequence[Shape], operands: Sequence[Any], common: CommonShape
) -> list[Any]:
    """The types, apart from their dtypes, that JAX gives results of operands of these types.

    JAX is asked by tracing one of its own ops, so that both accept the same shardings. No result
    is sharded along an axis that must stay whole.
    """
    if all(operand.sharding.mesh.empty for operand in operands):
        return [jax.core.ShapedArray(shape, jnp.float32) for shape in shapes]
    whole = [axis for axis, size in enumerate(common, -len(common)) if size is None]
    try:
        found = jax.make_jaxpr(functools.partial(_elementwise, whole))(*operands).out_avals[0]
    except Exception as error:  # the class of a sharding error is private
        error.add_note(f"The operands are those of {name}: {', '.join(map(str, operands))}.")
        raise
    return [found.update(shape=shape, sharding=sharded_like(found, shape)) for shape in shapes]


def sharded_like(like: Any, shape: Shape) -> Any:
    """The sharding of the type ``like``, along the axes where ``shape`` has the same length."""
    spec = like.sharding.spec
    own = [spec[a] if size == like.shape[a] else None for a, size in enumerate(shape, -len(shape))]
    return like.sharding.update(spec=spec.update(partitions=own))


def as_gradient(array: Any, like: Any) -> Any:
    """``array`` as the gradient for an array of the type ``like``, whose shape it already has."""
    wanted = like.to_ct_aval()
    manual, sharding = wanted.manual_axis_type, wanted.sharding
    if replicated := _varying(array) - manual.varying - manual.unreduced:
        array = jax.lax.psum(array, _in_order(replicated))
    # A "reduced" array is replicated too, but its user has asked to do that sum later.
    array = jax.lax.pcast(array.astype(like.dtype), _in_order(manual.unreduced), to="unreduced")
    if sharding.mesh.explicit_axes and jax.typeof(array).sharding != sharding:
        return jax.sharding.reshard(array, sharding)
    return array


def _elementwise(whole: Sequence[int], *arrays: Any) -> Any:
    """Any op would do that is not linear, and so refuses arrays that are yet to be summed."""
    floats = [array.astype(jnp.float32) for array in arrays]
    if whole:
        floats = [x.sum([a for a in whole if -a <= x.ndim], keepdims=True) for x in floats]
    return functools.reduce(jnp.arctan2, floats, floats[0])


def _varying(array: Any) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _in_order(axes: frozenset[str]) -> tuple[str, ...]:
    """A set's order differs between processes, which must all trace the same program."""
    return tuple(sorted(axes, key=str))
