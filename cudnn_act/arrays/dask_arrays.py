"""Dask arrays: a call is checked at once, and computed later, block by block."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cudnn_act.arrays import library_of, numpy_arrays
from cudnn_act.arrays.base import Detour, Library, Route, Shape, View

if TYPE_CHECKING:
    da: Any  # Dask's array functions have no annotations
else:
    import dask.array as da


class Dask(Library):
    def view(self, array: Any, write: bool) -> View:
        raise Detour(_LAZY)

    def locate(self, array: Any) -> object:
        return _library_of_blocks(array).locate(_empty(array))

    def upload(self, data: Any, beside: Any) -> Any:
        return _library_of_blocks(beside).upload(data, _empty(beside))

    def download(self, array: Any) -> Any:
        return _library_of_blocks(array).download(_as_array(array.compute()))


class _Lazy(Route):
    arrays = "Dask arrays, which have no memory yet; use it on one block"

    def forward(self, op: Any, values: Sequence[Any], options: dict[str, Any]) -> Any:
        values = _admit(values, options)
        meta = op._forward(_emptied(values), backend=options["backend"])
        call = _BlockedCall(op, values)
        if 0 in call.shape:
            return _zeros(meta, call.shape)
        return call.map(_Task(op, call.template, options["backend"]), op.__name__, meta)

    def backward(self, op: Any, dy: Any, values: Sequence[Any], options: dict[str, Any]) -> Any:
        dy, *values = _admit([dy, *values], options)
        wrt, backend = options["wrt"], options["backend"]
        meta, *empty = _emptied([dy, *values])
        op._backward(meta, empty, wrt, backend=backend)
        call = _BlockedCall(op, values)
        if dy.shape != call.shape:
            raise ValueError(f"dy has shape {dy.shape}, but must have shape {call.shape}")
        if isinstance(wrt, tuple | list):
            return tuple(call.gradients(dy, [op._names.index(name) for name in wrt], backend))
        floats = (n for n, v in enumerate(values) if _is_lazy(v) and v.dtype != bool)
        position = next(floats) if wrt is None else op._names.index(wrt)
        return call.gradients(dy, [position], backend)[0]


class _Operand(NamedTuple):
    """One use of the argument at ``position``, as an array of the result's rank."""

    position: int
    array: Any


class _BlockedCall:
    """A call in which only broadcasting is left. ``calls.uses`` says how."""

    def __init__(self, op: Any, values: Sequence[Any]) -> None:
        self._op, self._values = op, values
        uses = op._uses([_stand_in(value) for value in values])
        self.shape = np.broadcast_shapes(*(shape for _, shape in uses if shape is not None))
        self._axes = tuple(range(len(self.shape)))
        slots = [n for n, value in enumerate(values) if _is_lazy(value)]
        placements = len(uses) - len(slots)
        slots += range(len(values), len(values) + placements)
        #: The arguments for one block. An array that is not read stays an empty one.
        self.template = [*_emptied(values), *[None] * placements]
        self._operands: dict[int, _Operand] = {}
        for slot, (position, shape) in zip(slots, uses, strict=True):
            self.template[slot] = _empty(values[position]) if shape is None else _BLOCK
            if shape is not None and 0 not in shape:
                self._operands[slot] = _Operand(position, values[position].reshape(shape))

    def map(self, task: _Task, name: str, meta: Any, arrays: Sequence[Any] = ()) -> Any:
        arrays = _split_alike(arrays or [operand.array for operand in self._operands.values()])
        indexed = [each for array in arrays for each in (array, self._axes)]
        meta = da.utils.meta_from_array(meta, len(self.shape))
        return da.blockwise(task, self._axes, *indexed, token=name, meta=meta, dtype=meta.dtype)

    def gradients(self, dy: Any, positions: Sequence[int], backend: object) -> list[Any]:
        """One task per block makes that block's share of every gradient."""
        wanted = [slot for slot, each in self._operands.items() if each.position in positions]
        arrays = {
            slot: _widened(each.array) if slot in wanted and self._is_added(each) else each.array
            for slot, each in self._operands.items()
        }
        terms: dict[int, list[Any]] = {position: [] for position in positions}
        if wanted:
            task = _Task(self._op, self.template, backend, tuple(wanted))
            name, meta = f"{self._op.__name__}_backward", np.empty(0, object)
            shares = self.map(task, name, meta, [*arrays.values(), dy])
            for index, slot in enumerate(wanted):
                terms[self._operands[slot].position].append(self._sum(shares, index, arrays[slot]))
        return [_total(terms[position], self._values[position]) for position in positions]

    def _is_added(self, operand: _Operand) -> bool:
        """Whether its gradient in one block is only a part of the argument's."""
        uses = sum(other.position == operand.position for other in self._operands.values())
        return uses > 1 or operand.array.shape != self.shape

    def _sum(self, shares: Any, index: int, like: Any) -> Any:
        axes = self._axes
        repeated = tuple(axis for axis in axes if like.shape[axis] != self.shape[axis])
        share = da.blockwise(
            *(operator.getitem, axes, shares, axes, index, None),
            adjust_chunks=dict.fromkeys(repeated, 1),
            meta=like._meta,
            dtype=like.dtype,
        )
        return share.sum(repeated, keepdims=True) if repeated else share


#: Marks a place in a template that takes the next block. Unlike ``object()``, it survives pickling.
_BLOCK = ...


@dataclass(frozen=True)
class _Task:
    """The work on one block. For gradients, ``wrt`` has their slots and ``dy`` comes last."""

    op: Any
    template: Sequence[Any]
    backend: object
    wrt: tuple[int, ...] = ()

    def __call__(self, *blocks: Any) -> Any:
        op = _separated(self.op, len(self.template) - len(self.op._names))
        remaining = map(_as_array, blocks)
        values = [next(remaining) if value is _BLOCK else value for value in self.template]
        if not self.wrt:
            return op._forward(values, backend=self.backend)
        names = tuple(op._names[slot] for slot in self.wrt)
        return op._backward(next(remaining), values, names, backend=self.backend)


@functools.lru_cache(maxsize=64)
def _separated(op: Any, placements: int) -> Any:
    return op._separated(placements) if placements else op


def _admit(values: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """``values``, with every array a Dask array of known shape."""
    if options["out"] is not None:
        raise ValueError("out= cannot be used with Dask arrays; omit it, and store the result")
    if options["stream"] is not None:
        raise ValueError("stream= cannot be used with Dask arrays; each worker uses its own")
    return [_lazy(value) for value in values]


def _lazy(value: Any) -> Any:
    library = None if isinstance(value, np.generic) else library_of(value)
    if library is None:
        return value
    if library is LIBRARY:
        if math.isnan(value.size):
            raise ValueError(
                f"a Dask array has the unknown shape {value.shape}; "
                "call its compute_chunk_sizes() first"
            )
        return _without_empty_blocks(value)
    if library is numpy_arrays.LIBRARY:
        value = library.view(value, False).array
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


def _library_of_blocks(array: Any) -> Library:
    if (library := library_of(block := _empty(array))) is None:
        raise TypeError(
            f"Dask blocks of type {type(block).__name__} are not supported; "
            "convert them to NumPy or CuPy arrays with map_blocks"
        )
    return library


def _is_lazy(value: object) -> bool:
    return isinstance(value, da.Array)


def _as_array(block: Any) -> Any:
    """A block without axes may be a NumPy scalar, which an op would take for a number."""
    return np.asarray(block) if isinstance(block, np.generic) else block


def _empty(array: Any) -> Any:
    return da.utils.meta_from_array(array, 1)


def _emptied(values: Sequence[Any]) -> list[Any]:
    """A call on these compiles nothing, and makes every check but that of the shapes."""
    return [_empty(value) if _is_lazy(value) else value for value in values]


def _stand_in(value: Any) -> Any:
    """An array of the same shape and dtype that takes no memory."""
    return np.broadcast_to(np.zeros((), value.dtype), value.shape) if _is_lazy(value) else value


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


def _total(terms: Sequence[Any], like: Any) -> Any:
    if not terms:
        return _zeros(like._meta, like.shape)
    total = functools.reduce(operator.add, (term.reshape(like.shape) for term in terms))
    return total.astype(like.dtype)


def _zeros(meta: Any, shape: Shape) -> Any:
    return da.zeros(shape, dtype=meta.dtype, meta=da.utils.meta_from_array(meta, len(shape)))


_LAZY = _Lazy()
LIBRARY = Dask()
