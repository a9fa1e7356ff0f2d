"""A Python callback as a step of an XLA program, which each device runs on its own shard.

XLA gathers the operands of a call that it knows nothing about. ``custom_partitioning`` tells it
along which axes this one can be cut. All that depends on JAX's private names is in this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import numpy as jnp
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh
from jaxlib.xla_client import HloSharding, OpSharding

from cudnn_act.frameworks.broadcasting import CommonShape
from cudnn_act.frameworks.jax.types import sharded_like
from cudnn_act.support.sizes import Shape

#: Takes XLA's execution context, the list of output buffers, and then each input buffer.
Callback: TypeAlias = Callable[..., None]

#: By platform, the handlers through which ``buffer_callback`` has XLA call Python.
HANDLERS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


def register(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Give a primitive a lowering rule that calls ``lower``."""
    mlir.register_lowering(primitive, rule)
    prim_requires_devices_during_lowering.add(primitive)  # custom_partitioning needs them


def lower(context: Any, operands: Sequence[Any], callback: Callback, common: CommonShape) -> Any:
    """Emit a call of ``callback``, which must take buffers of any shape."""
    if _may_be_split(context, common):
        function = _partitioned(context, _by_index(context, callback), common)
        context = _with_devices(context)
    else:
        function = buffer_callback(callback, context.avals_out)
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _may_be_split(context: Any, common: CommonShape) -> bool:
    """Whether XLA has yet to divide the call between devices."""
    if None not in common and all(result.size <= 1 for result in context.avals_out):
        return False
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):  # inside shard_map, which may leave axes to XLA
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1


def _with_devices(context: Any) -> Any:
    """``custom_partitioning`` fails inside a ``shard_map`` over a mesh that names no devices.

    It only counts them, so any device can stand in for each.
    """
    axes = context.module_context.axis_context
    if not (isinstance(axes, mlir.SPMDAxisContext) and isinstance(axes.mesh, AbstractMesh)):
        return context
    devices = np.full(axes.mesh.axis_sizes, jax.devices()[0])
    mesh = Mesh(devices, axes.mesh.axis_names, axes.mesh.axis_types)
    axes = mlir.SPMDAxisContext(mesh, axes.manual_axes)
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def _by_index(context: Any, callback: Callback) -> Callable[..., Any]:
    """Add ``callback`` to the program now, and give a function that emits a call of it later.

    A shard's code is made while XLA compiles, when the program's list of callbacks is closed. So
    it cannot use ``buffer_callback``, and these are that function's two steps taken apart.
    """
    module, count = context.module_context, len(context.avals_in)
    dtypes = [result.dtype for result in context.avals_out]
    if (handler := HANDLERS.get("+".join(module.platforms))) is None:
        raise ValueError(
            f"cudnn_act cannot be compiled for {' and '.join(module.platforms)}; "
            f"choose one of JAX's platforms {' and '.join(HANDLERS)}"
        )

    def on_buffers(execution: Any, *buffers: Any) -> tuple[()]:
        callback(execution, buffers[count:], *buffers[:count])
        return ()

    index = np.uint64(len(module.host_callbacks))
    module.add_host_callback(on_buffers)

    def emit(shapes: Iterable[Shape], arrays: Sequence[Any]) -> Any:
        results = list(map(jax.ShapeDtypeStruct, shapes, dtypes))
        return tuple(jax.ffi.ffi_call(handler, results)(*arrays, index=index))

    return emit


def _partitioned(context: Any, emit: Callable[..., Any], common: CommonShape) -> Callable[..., Any]:
    """The call as a function that XLA can divide along every axis that may be cut.

    Operands and results are broadcast along those axes, so that one sharding fits them all. A
    shard then takes only the first element along each axis that was broadcast. XLA cancels that
    slice against the broadcast, so the large array is never made.
    """
    rank, given, wanted = len(common), context.avals_in, context.avals_out
    whole = [axis for axis, size in enumerate(common) if size is None]
    # Under an explicit mesh, the type of the largest result says how the work is divided.
    largest = max(wanted, key=lambda result: (result.ndim, result.size))
    stated = largest.sharding if largest.sharding.mesh.explicit_axes else None

    def spread(shape: Shape, sizes: CommonShape) -> Shape:
        """``shape`` at the call's rank, with ``sizes`` along the axes that may be cut."""
        padded = (1,) * (rank - len(shape)) + shape
        return tuple(own if a in whole else sizes[a] or 0 for a, own in enumerate(padded))

    def narrowed(array: Any, like: Any) -> Any:
        """Undo ``spread``, for the whole or for a shard of an array of the type ``like``."""
        own = (slice(1 if size == 1 else None) for size in like.shape)
        return array[(*[0] * (rank - like.ndim), *own)]

    def on_shard(*arrays: Any) -> Any:
        shapes = [spread(each.shape, arrays[0].shape) for each in wanted]
        own = [
            tuple(1 if n == 1 else shape[axis] for axis, n in enumerate(each.shape, -each.ndim))
            for each, shape in zip(wanted, shapes, strict=True)
        ]
        found = emit(own, list(map(narrowed, arrays, given)))
        return tuple(map(jnp.broadcast_to, found, shapes))

    def without_a_mesh(*arrays: Any) -> Any:
        """Under an explicit mesh JAX would state the shardings, which XLA by then cannot take."""
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return on_shard(*arrays)

    def partition(mesh: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        sharding = _unsharded_along(outputs[0].sharding, rank, whole)
        return mesh, without_a_mesh, (sharding,) * len(outputs), (sharding,) * len(operands)

    def propagate(mesh: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Takes the place of ``sharding_rule`` under GSPMD, XLA's older partitioner."""
        shardings = [
            _unsharded_along(o.sharding, rank, whole) for o in operands if o.sharding is not None
        ]
        return (min(shardings, key=lambda each: each.is_fully_replicated),) * len(outputs)

    # JAX only takes the results' types from this function. What runs is ``on_shard``.
    spread_shapes = [spread(each.shape, common) for each in wanted]
    call: Any = custom_partitioning(lambda *arrays: emit(spread_shapes, arrays))
    # In the rule, axes with the same name are sharded alike. Each whole axis has its own name.
    factors = [
        " ".join(f"whole{n}_{a}" if a in whole else f"cut{a}" for a in range(rank))
        for n in range(len(given) + len(wanted))
    ]
    rule = f"{', '.join(factors[: len(given)])} -> {', '.join(factors[len(given) :])}"
    call.def_partition(partition, propagate, decode_shardings=False, sharding_rule=rule)

    def expanded(array: Any) -> Any:
        if stated:  # this gathers any whole axis, which a broadcast cannot do
            array = jax.sharding.reshard(array, sharded_like(largest, array.shape))
        return jnp.broadcast_to(array, spread(array.shape, common), out_sharding=stated)

    def function(*arrays: Any) -> Any:
        results = list(map(narrowed, call(*map(expanded, arrays)), wanted))
        return jax.sharding.reshard(results, [r.sharding for r in wanted]) if stated else results

    return function


def _unsharded_along(sharding: Any, rank: int, axes: Sequence[int]) -> Any:
    """The same sharding, but with a copy for each device that had a part of one of these axes."""
    tiled = sharding._to_xla_hlo_sharding(rank)
    if not (axes and tiled.is_tiled()):
        return sharding
    tiles = np.reshape(tiled.tile_assignment_devices(), tiled.tile_assignment_dimensions())
    kept = [1 if axis in axes else size for axis, size in enumerate(tiles.shape)]
    copies = np.moveaxis(tiles, axes, range(-len(axes), 0)).reshape(*kept, -1)
    replicated = [OpSharding.Type.REPLICATED] * (1 + tiled.replicate_on_last_tile_dim())
    found = HloSharding.subgroup_with_device_ordering(copies, tiled.subgroup_types() + replicated)
    return type(sharding)(sharding._device_assignment, found)
