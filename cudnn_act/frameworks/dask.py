"""The frontend of Dask arrays: a call is checked at once, and computed later, block by block."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from cudnn_act.arrays import dask_arrays, library_of, numpy_arrays
from cudnn_act.arrays.dask_arrays import as_array, empty_block
from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.frameworks.broadcasting import Broadcasting, CommonShape, Framework, common_shape
from cudnn_act.frameworks.template import CallTemplate, Hole
from cudnn_act.support import dtypes
from cudnn_act.support.sizes import Shape

if TYPE_CHECKING:
    da: Any  # Dask's array functions have no annotations
else:
    import dask.array as da


ARRAYS = "Dask arrays, which have no memory yet; use it on one block"


def forward(operation: Operation, values: Values, options: Options) -> object:
    return _BlockedCall(operation, _admit(values, options), options.backend).forward()


def backward(operation: Operation, dy: Any, values: Values, wrt: Wrt, options: Options) -> object:
    call = _BlockedCall(operation, values := _admit(values, options), options.backend)
    is_tuple = call.trace.is_tuple and isinstance(dy, tuple | list)
    dys = _admit(tuple(dy) if is_tuple else (dy,), options)
    return call.backward(_Blocked().array_dys(operation, values, dys, _full), is_tuple, wrt)


class _Blocked(Framework):
    xp = da

    def describe(self, value: Any) -> Abstract | None:
        if not isinstance(value, da.Array):
            return None
        return Abstract(value.shape, dtypes.from_numpy(value.dtype))

    def blank(self, array: Any) -> object:
        return empty_block(array)

    def moved(self, array: Any, move: Shape | slice) -> Any:
        if not array.size:  # Dask cannot reshape an empty array of several blocks
            return _zeros(array, super().moved(np.empty(array.shape), move).shape)
        return _without_empty_blocks(super().moved(array, move))


class _BlockedCall(Broadcasting):
    """A call that runs once for each block. A block has all of every axis that must stay whole."""

    def __init__(self, operation: Operation, values: Values, backend: str | None) -> None:
        super().__init__(_Blocked(), operation, values)
        read = {slot: self.values[slot] for slot in sorted(self.uses)}
        self._common = common_shape(self.trace, read.values())
        self._axes = tuple(range(len(self._common)))
        #: The arrays that are read, all with the same rank.
        self._arrays = {slot: _with_rank(array, len(self._axes)) for slot, array in read.items()}
        self._is_empty = all(0 in shape for shape in self.shapes)
        arguments = tuple(Hole.ARRAY if n in read else v for n, v in enumerate(self.values))
        self._template = CallTemplate(self.operation, arguments, backend, (), self.trace.is_tuple)
        self._metas = self._check(self._template, list(self._arrays.values()))

    def forward(self) -> object:
        if self._is_empty:
            results = list(map(_zeros, self._metas, self.shapes))
        else:
            arrays, name = list(self._arrays.values()), self.operation.name
            found = self._map(self._template, name, arrays, self._metas, self.shapes)
            results = list(map(_first_copy, found, self.shapes))
        return tuple(results) if self.trace.is_tuple else results[0]

    def gradients(self, slots: tuple[int, ...], dys: Values) -> Sequence[Any]:
        """Each block's kernel sums within the block, and Dask sums over the blocks."""
        given: list[Any] = [dy for dy in dys if dy is not None]
        if any(dy.ndim < len(self._axes) or self._lacking(dy.shape) for dy in given):
            return super().gradients(slots, dys)  # every block would count such a dy once more
        own = {
            slot: _widened(array) if slot in slots and self._is_added(slot) else array
            for slot, array in self._arrays.items()
        }
        holes = (None if dy is None else Hole.ARRAY for dy in dys)
        template = dataclasses.replace(
            self._template,
            arguments=(*holes, *self._template.arguments),
            wrt=tuple(self.operation.names[slot] for slot in slots),
        )
        arrays, shapes = [*given, *own.values()], [own[slot].shape for slot in slots]
        metas = self._check(template, arrays)
        if self._is_empty:
            return []
        shares = self._map(template, f"{self.operation.name}_backward", arrays, metas, shapes)
        totals = (
            share.sum(axes, keepdims=True) if (axes := self._lacking(shape)) else share
            for share, shape in zip(shares, shapes, strict=True)
        )
        return [total.reshape(self.values[n].shape) for n, total in zip(slots, totals, strict=True)]

    def _lacking(self, shape: Shape) -> tuple[int, ...]:
        """The axes that may be cut, and along which an array of ``shape`` is broadcast."""
        return tuple(a for a in self._axes if self._common[a] not in (None, shape[a]))

    def _is_added(self, slot: int) -> bool:
        """Whether an array's gradient in one block is only a part of the argument's."""
        uses = sum(use.position == self.uses[slot].position for use in self.uses.values())
        return uses > 1 or bool(self._lacking(self._arrays[slot].shape))

    def _check(self, template: CallTemplate, arrays: Sequence[Any]) -> Sequence[Any]:
        """Run the call on a batch of no blocks, which compiles nothing but raises any error.

        The empty results have the kind and the dtype of the real ones. Dask calls those metas.
        """
        batches = []
        for array in arrays:
            shape = (n if self._common[axis] is None else 1 for axis, n in enumerate(array.shape))
            block: Any = empty_block(array)
            batches.append(block.reshape((0, *shape)))
        return template.run(template.fill(batches))

    def _map(
        self,
        template: CallTemplate,
        name: str,
        arrays: Sequence[Any],
        metas: Sequence[Any],
        shapes: Sequence[Shape],
    ) -> list[Any]:
        """Run the call on each block, and give a Dask array for each of its results' ``shapes``.

        Along an axis that a result lacks, that array has one element from each block.
        """
        axes, (chunks, arrays) = self._axes, _split_alike(arrays, self._common)
        blockwise = functools.partial(da.blockwise, token=name, align_arrays=False)
        task = functools.partial(_on_blocks, template, len(axes))
        operands = [each for array in arrays for each in (array, axes)]
        if len(shapes) > 1:  # one task computes all results, and then a task for each takes its own
            tuples = np.empty([0] * len(axes), object)
            operands = [blockwise(task, axes, *operands, wanted=slice(None), meta=tuples), axes]
        results = []
        for index, (shape, meta) in enumerate(zip(shapes, metas, strict=True)):
            padded = (1,) * (len(axes) - len(shape)) + shape
            sizes = {
                a: chunks[a] if size == self._common[a] else (size,) * len(chunks[a])
                for a, size in enumerate(padded)
            }
            take = functools.partial(task, wanted=0) if len(shapes) == 1 else itemgetter(index)
            like = da.utils.meta_from_array(meta, len(axes))
            results.append(blockwise(take, axes, *operands, meta=like, adjust_chunks=sizes))
        return results


def _on_blocks(call: CallTemplate, rank: int, *blocks: object, wanted: int | slice) -> object:
    results = call.run(call.fill(map(as_array, blocks)))
    return tuple([_with_rank(result, rank) for result in results])[wanted]


def _with_rank(array: Any, rank: int) -> Any:
    return array if array.ndim == rank else array[(None,) * (rank - array.ndim)]


def _first_copy(array: Any, shape: Shape) -> Any:
    """A result of ``shape``. Along an axis that it lacks, every block has given the same values."""
    if array.shape == shape:
        return array
    return array[(*[0] * (array.ndim - len(shape)), *map(slice, shape))]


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


def _split_alike(arrays: Sequence[Any], common: CommonShape) -> tuple[list[Shape], list[Any]]:
    """The sizes of the blocks along each axis, and the arrays cut into those blocks.

    Smaller arrays are split as the largest is. Dask would cut the largest at their edges too.
    An axis that is empty or must stay whole is one block, for which the size 0 is given.
    """
    largest, labelled = max(arrays, key=lambda array: array.size), []
    for n, array in enumerate(arrays):
        sizes = {axis: -1 for axis, size in enumerate(common) if not size}
        # Arrays may differ in length along a whole axis, so it has its own label in each.
        labels = [(n, axis) if axis in sizes else axis for axis in range(len(common))]
        if array.size != largest.size:
            shared = (axis for axis, size in enumerate(array.shape) if size == largest.shape[axis])
            sizes = {axis: largest.chunks[axis] for axis in shared} | sizes
        labelled += [array.rechunk(sizes) if sizes else array, labels]
    chunks, alike = da.unify_chunks(*labelled)
    return [chunks.get(axis, (0,)) for axis in range(len(common))], alike


def _widened(array: Any) -> Any:
    """A gradient has its input's dtype, and partial sums must not be rounded to 16 bits."""
    return array.astype(np.float32) if array.dtype.itemsize == 2 else array


def _full(shape: Shape, number: float, dtype: dtypes.DType, beside: Any) -> Any:
    return _lazy(dask_arrays.LIBRARY.upload(np.full(shape, number, dtype.numpy), beside))


def _zeros(meta: Any, shape: Shape) -> Any:
    return da.zeros(shape, dtype=meta.dtype, meta=da.utils.meta_from_array(meta, len(shape)))
