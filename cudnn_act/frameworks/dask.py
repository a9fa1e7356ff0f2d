"""The frontend of Dask arrays: a call is checked at once, and computed later, block by block."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnn_act.arrays import dask_arrays, library_of, numpy_arrays
from cudnn_act.arrays.dask_arrays import as_array, empty_block
from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.frameworks.broadcasting import Broadcasting, Framework, common_shape
from cudnn_act.frameworks.template import CallTemplate, Hole
from cudnn_act.support import dtypes
from cudnn_act.support.sizes import Shape

if TYPE_CHECKING:
    da: Any  # Dask's array functions have no annotations
else:
    import dask.array as da


ARRAYS = "Dask arrays, which have no memory yet; use it on one block"
#: A task that gives all of its results makes blocks that are tuples.
_ALL, _TUPLES = slice(None), np.empty(0, object)


def forward(operation: Operation, values: Values, options: Options) -> object:
    values = _admit(values, options)
    if _Blocked().trace(operation, values).reduces:
        return _on_whole_rows(operation, values, options.backend)
    meta = operation.forward(_emptied(values), backend=options.backend)
    call, is_tuple = _BlockedCall(operation, values, options.backend), isinstance(meta, tuple)
    if 0 in call.shape:
        return tuple(_zeros(m, call.shape) for m in meta) if is_tuple else _zeros(meta, call.shape)
    template = CallTemplate(call.operation, call.arguments, options.backend, (), is_tuple)
    if not is_tuple:
        return call.map(functools.partial(_on_blocks, template, 0), operation.name, meta)
    together = call.map(functools.partial(_on_blocks, template, _ALL), operation.name, _TUPLES)
    return tuple(call.pick(together, index, each) for index, each in enumerate(meta))


def backward(operation: Operation, dy: Any, values: Values, wrt: Wrt, options: Options) -> object:
    values, backend = _admit(values, options), options.backend
    trace = _Blocked().trace(operation, values)
    is_tuple = trace.is_tuple and isinstance(dy, tuple | list)
    dys = _admit(tuple(dy) if is_tuple else (dy,), options)
    dys = _Blocked().array_dys(operation, values, dys, _full)
    if trace.reduces:
        operation.recipe(_Blocked().abstracted(values), None, backend)  # for its checks
        return Broadcasting(_Blocked(), operation, values).backward(dys, is_tuple, wrt)
    call, empty = _BlockedCall(operation, values, backend), _emptied(dys)
    operation.backward(empty if is_tuple else empty[0], _emptied(values), wrt, backend=backend)
    return call.backward(dys, is_tuple, wrt)


def _on_blocks(call: CallTemplate, wanted: int | slice, *blocks: object) -> object:
    return call.run(call.fill(map(as_array, blocks)))[wanted]


def _on_whole_rows(operation: Operation, values: Values, backend: str | None) -> object:
    """A call that reduces. The chunks along each reduced axis are merged first."""
    operation.recipe(_Blocked().abstracted(values), None, backend)  # for its checks
    call = _BlockedCall(operation, values, backend)
    trace, arrays = call.trace, list(call.arrays.values())
    common = common_shape([array.shape for array in arrays], trace.whole_axes)
    chunks = [
        size and max((a for a in arrays if a.shape[axis] == size), key=_size).chunks[axis]
        for axis, size in enumerate(common)
    ]
    axes, indexed = tuple(range(len(common))), []
    for array in arrays:
        own = (chunks[a] if chunks[a] and array.shape[a] == common[a] else -1 for a in axes)
        indexed += [array.rechunk(tuple(own)), axes]
    template = CallTemplate(call.operation, call.arguments, backend, (), trace.is_tuple)
    task, meta = (
        functools.partial(_on_blocks, template, _ALL),
        _TUPLES.reshape([0] * len(axes) or -1),
    )
    together = da.blockwise(
        task, axes, *indexed, token=operation.name, meta=meta, align_arrays=False
    )
    results = []
    for index, (shape, dtype) in enumerate(zip(call.shapes, trace.dtypes, strict=True)):
        meta = da.utils.meta_from_array(arrays[0], len(axes), dtype.numpy)
        padded = (1,) * (len(axes) - len(shape)) + shape
        # Along an axis that a result lacks, every block has the same values. The first is kept.
        sizes = {
            a: chunks[a] if chunks[a] and n == common[a] else (n,) * together.numblocks[a]
            for a, n in enumerate(padded)
        }
        pick = functools.partial(_with_rank, len(axes), index)
        every = da.blockwise(pick, axes, together, axes, meta=meta, adjust_chunks=sizes)
        results.append(every[(*[0] * (len(axes) - len(shape)), *map(slice, shape))])
    return tuple(results) if trace.is_tuple else results[0]


_size = operator.attrgetter("size")


def _with_rank(rank: int, index: int, results: Sequence[Any]) -> object:
    return results[index][(None,) * (rank - results[index].ndim)]


class _Blocked(Framework):
    xp = da

    def describe(self, value: Any) -> Abstract | None:
        return Abstract(value.shape, dtypes.from_numpy(value.dtype)) if _is_lazy(value) else None

    def blank(self, array: Any) -> object:
        return empty_block(array)

    def moved(self, array: Any, move: Shape | slice) -> Any:
        return _without_empty_blocks(super().moved(array, move)) if array.size else array


class _BlockedCall(Broadcasting):
    def __init__(self, operation: Operation, values: Values, backend: str | None) -> None:
        super().__init__(_Blocked(), operation, values)
        self.shape = self.shapes[0]
        rank = max([len(self.shape), *(self.values[slot].ndim for slot in self.uses)])
        self._backend, self._axes = backend, tuple(range(rank))
        self.arguments = tuple(
            Hole.ARRAY if n in self.uses else v for n, v in enumerate(self.values)
        )
        #: The arrays that are read, all with the same rank.
        self.arrays = {
            slot: self.values[slot][(None,) * (rank - self.values[slot].ndim)]
            for slot in sorted(self.uses)
        }

    def map(self, task: object, name: str, meta: Any, arrays: Sequence[Any] = ()) -> Any:
        arrays = _split_alike(arrays or list(self.arrays.values()))
        indexed = [each for array in arrays for each in (array, self._axes)]
        meta = da.utils.meta_from_array(meta, len(self.shape))
        return da.blockwise(task, self._axes, *indexed, token=name, meta=meta, dtype=meta.dtype)

    def pick(self, together: Any, index: int, meta: Any, **options: object) -> Any:
        """One of the arrays that each block of ``together`` holds."""
        axes, meta = self._axes, da.utils.meta_from_array(meta, len(self.shape))
        arguments = operator.getitem, axes, together, axes, index, None
        return da.blockwise(*arguments, meta=meta, dtype=meta.dtype, **options)

    def gradients(self, slots: tuple[int, ...], dys: Values) -> Sequence[Any]:
        """Each block's kernel sums within the block, and Dask sums over the blocks."""
        if 0 in self.shape:
            return []
        arrays = {
            slot: _widened(array) if slot in slots and self._is_added(slot) else array
            for slot, array in self.arrays.items()
        }
        operation, given = self.operation, [dy for dy in dys if dy is not None]
        arguments = (*(None if dy is None else Hole.ARRAY for dy in dys), *self.arguments)
        wrt = tuple(operation.names[slot] for slot in slots)
        template = CallTemplate(operation, arguments, self._backend, wrt, self.trace.is_tuple)
        task, name = functools.partial(_on_blocks, template, _ALL), f"{operation.name}_backward"
        shares = self.map(task, name, _TUPLES, [*given, *arrays.values()])
        totals = (self._sum(shares, index, arrays[slot]) for index, slot in enumerate(slots))
        return [total.reshape(self.values[n].shape) for n, total in zip(slots, totals, strict=True)]

    def _is_added(self, slot: int) -> bool:
        """Whether its gradient in one block is only a part of the argument's."""
        uses = sum(use.position == self.uses[slot].position for use in self.uses.values())
        return uses > 1 or self.arrays[slot].shape != self.shape

    def _sum(self, shares: Any, index: int, like: Any) -> Any:
        axes = self._axes
        repeated = tuple(axis for axis in axes if like.shape[axis] != self.shape[axis])
        share = self.pick(shares, index, like._meta, adjust_chunks=dict.fromkeys(repeated, 1))
        return share.sum(repeated, keepdims=True) if repeated else share


def _admit(values: Values, options: Options) -> Values:
    """``values``, with every array a Dask array of known shape."""
    if options.out is not None:
        raise ValueError("out= cannot be used with Dask arrays; omit it, and store the result")
    if options.stream is not None:
        raise ValueError("stream= cannot be used with Dask arrays; each worker uses its own")
    return tuple(map(_lazy, values))


def _lazy(value: Any) -> Any:
    library = library_of(value)
    if library is None:
        return value
    if library is dask_arrays.LIBRARY:
        if math.isnan(value.size):
            raise ValueError(
                f"a Dask array has the unknown shape {value.shape}; "
                "call its compute_chunk_sizes() first"
            )
        return _without_empty_blocks(value)
    if library is numpy_arrays.LIBRARY:
        value = library.view(value, False)[2]
    if not da.chunk_types.is_valid_chunk_type(type(value)):
        raise TypeError(
            f"a {type(value).__name__} cannot be a block of a Dask array; "
            "beside Dask arrays, pass NumPy or CuPy arrays"
        )
    return da.from_array(value, chunks=-1)


def _without_empty_blocks(array: Any) -> Any:
    """Filters leave them. Dask broadcasts and reshapes an axis of length 1 as if it had none."""
    if not array.size or not any(0 in sizes for sizes in array.chunks):
        return array
    return array.rechunk(tuple(tuple(filter(None, sizes)) for sizes in array.chunks))


def _is_lazy(value: object) -> bool:
    return isinstance(value, da.Array)


def _emptied(values: Sequence[object]) -> Values:
    """A call on these compiles nothing, and makes every check but that of the shapes."""
    return tuple(empty_block(value) if _is_lazy(value) else value for value in values)


def _split_alike(arrays: Sequence[Any]) -> list[Any]:
    """Split smaller arrays as the largest is. Dask would cut the largest at their edges too."""
    largest = max(arrays, key=lambda array: array.size)
    return [
        array
        if array.size == largest.size
        else array.rechunk(
            {a: largest.chunks[a] for a, size in enumerate(array.shape) if size == largest.shape[a]}
        )
        for array in arrays
    ]


def _widened(array: Any) -> Any:
    """A gradient has its input's dtype, and partial sums must not be rounded to 16 bits."""
    return array.astype(np.float32) if array.dtype.itemsize == 2 else array


def _full(shape: Shape, number: float, dtype: dtypes.DType, beside: Any) -> Any:
    return _lazy(dask_arrays.LIBRARY.upload(np.full(shape, number, dtype.numpy), beside))


def _zeros(meta: Any, shape: Shape) -> Any:
    return da.zeros(shape, dtype=meta.dtype, meta=da.utils.meta_from_array(meta, len(shape)))
