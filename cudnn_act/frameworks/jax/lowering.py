"""A Python callback as a step of an XLA program, which each device runs on its own shard.

XLA gathers the operands of a call that it knows nothing about. ``custom_partitioning`` tells it
along which axes this one can be cut. All that depends on JAX's private names is in this module.
"""

from __future__ import annotations

import functools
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

from cudnn_act.support.sizes import Shape

#: Takes XLA's execution context, the list of output buffers, and then each input buffer.
Callback: TypeAlias = Callable[..., None]

#: By platform, the handlers through which ``buffer_callback`` has XLA call Python.
HANDLERS = {"cpu": "xla_buffer_python_cpu_callback", "cuda": "xla_buffer_python_gpu_callback"}


def register(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Give a primitive a lowering rule that calls ``lower``."""
    mlir.register_lowering(primitive, rule)
    prim_requires_devices_during_lowering.add(primitive)  # custom_partitioning needs them


def lower(
    context: Any, operands: Sequence[Any], callback: Callback, common: Sequence[int | None] | None
) -> Any:
    """Emit a call of ``callback``, which must take buffers of any shape.

    It is elementwise if ``common`` is None. Otherwise that is the call's ``common_shape``.
    """
    if _may_be_split(context, common is None):
        emit = _by_index(context, callback)
        function = (
            _partitioned(context, emit) if common is None else _by_rows(context, emit, common)
        )
        context = _with_devices(context)
    else:
        function = buffer_callback(callback, context.avals_out)
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


def _may_be_split(context: Any, is_elementwise: bool) -> bool:
    """Whether XLA has yet to divide the call between devices."""
    if is_elementwise and context.avals_out[0].size <= 1:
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


def _partitioned(context: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """The call as a function that XLA can divide in any way.

    Every operand is broadcast to the results' shape, so that one sharding fits them all. A shard
    then takes only the first element along each axis that was broadcast. XLA cancels that slice
    against the broadcast, so the large array is never made.
    """
    results, shape = context.avals_out, context.avals_out[0].shape
    padded = [(1,) * (len(shape) - operand.ndim) + operand.shape for operand in context.avals_in]
    slices = [tuple(slice(1 if size == 1 else None) for size in sizes) for sizes in padded]

    def on_shard(*arrays: Any) -> Any:
        own = [array[index] for array, index in zip(arrays, slices, strict=True)]
        return emit([arrays[0].shape] * len(results), own)

    def partition(mesh: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        sharding = outputs[0].sharding
        return mesh, on_shard, (sharding,) * len(outputs), (sharding,) * len(operands)

    def propagate(mesh: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Takes the place of ``sharding_rule`` under GSPMD, XLA's older partitioner."""
        shardings = [operand.sharding for operand in operands if operand.sharding is not None]
        return (min(shardings, key=lambda each: each.is_fully_replicated),) * len(outputs)

    call: Any = custom_partitioning(lambda *arrays: emit([shape] * len(results), arrays))
    rule = " -> ".join(", ".join(["..."] * len(side)) for side in (padded, results))
    call.def_partition(partition, propagate, decode_shardings=False, sharding_rule=rule)
    sharding = results[0].sharding if results[0].sharding.mesh.explicit_axes else None
    expand = functools.partial(jnp.broadcast_to, shape=shape, out_sharding=sharding)

    def function(*arrays: Any) -> Any:
        found = call(*map(expand, arrays))
        return jax.sharding.reshard(found, sharding) if sharding else found

    return function


def _by_rows(
    context: Any, emit: Callable[..., Any], common: Sequence[int | None]
) -> Callable[..., Any]:
    """``_partitioned`` for a call that reduces. Only the axes that can be cut are broadcast."""
    rank, given, wanted = len(common), context.avals_in, context.avals_out
    whole = [axis for axis, size in enumerate(common) if size is None]

    def spread(shape: Shape, sizes: Sequence[int | None]) -> Shape:
        padded = (1,) * (rank - len(shape)) + shape
        return tuple(own if a in whole else sizes[a] or 0 for a, own in enumerate(padded))

    def narrowed(array: Any, shape: Shape) -> Any:
        """Undo ``spread``."""
        return array[(*[0] * (rank - len(shape)), *(slice(1 if n == 1 else None) for n in shape))]

    def on_shard(*arrays: Any) -> Any:
        shapes = [spread(each.shape, arrays[0].shape) for each in wanted]
        own = [
            tuple(
                1 if n == 1 else size
                for n, size in zip(each.shape, shape[rank - each.ndim :], strict=True)
            )
            for each, shape in zip(wanted, shapes, strict=True)
        ]
        found = emit(
            own, [narrowed(array, each.shape) for array, each in zip(arrays, given, strict=True)]
        )
        return tuple(map(jnp.broadcast_to, found, shapes))

    def without_a_mesh(*arrays: Any) -> Any:
        """Under an explicit mesh JAX would state the shardings, which XLA by then cannot take."""
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return on_shard(*arrays)

    def partition(mesh: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        sharding = _unsharded_along(outputs[0].sharding, rank, whole)
        return mesh, without_a_mesh, (sharding,) * len(outputs), (sharding,) * len(operands)

    def propagate(mesh: Any, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        shardings = [
            _unsharded_along(o.sharding, rank, whole) for o in operands if o.sharding is not None
        ]
        return (min(shardings, key=lambda each: each.is_fully_replicated),) * len(outputs)

    call: Any = custom_partitioning(lambda *arrays: on_shard(*arrays))
    factors = [
        " ".join(f"whole{n}_{a}" if a in whole else f"cut{a}" for a in range(rank))
        for n in range(len(given) + len(wanted))
    ]
    rule = f"{', '.join(factors[: len(given)])} -> {', '.join(factors[len(given) :])}"
    call.def_partition(partition, propagate, decode_shardings=False, sharding_rule=rule)

    def function(*arrays: Any) -> Any:
        found = call(*(jnp.broadcast_to(array, spread(array.shape, common)) for array in arrays))
        return [narrowed(array, each.shape) for array, each in zip(found, wanted, strict=True)]

    return function


def _unsharded_along(sharding: Any, rank: int, axes: Sequence[int]) -> Any:
    """The same sharding, but with a copy for each device that had a part of one of these axes."""
    tiled = sharding._to_xla_hlo_sharding(rank)
    if not tiled.is_tiled():
        return sharding
    tiles = np.reshape(tiled.tile_assignment_devices(), tiled.tile_assignment_dimensions())
    kept = [1 if axis in axes else size for axis, size in enumerate(tiles.shape)]
    copies = np.moveaxis(tiles, axes, range(-len(axes), 0)).reshape(*kept, -1)
    replicated = [OpSharding.Type.REPLICATED] * (1 + tiled.replicate_on_last_tile_dim())
    found = HloSharding.subgroup_with_device_ordering(copies, tiled.subgroup_types() + replicated)
    return type(sharding)(sharding._device_assignment, found)
