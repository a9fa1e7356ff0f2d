"""Whether arrays share memory, decided from shapes and strides alone."""

from __future__ import annotations

import types
from typing import NamedTuple

import numpy as np

from cudnn_act.arrays.base import HostArray, Spec
from cudnn_act.support.sizes import Shape, later

#: Steps that NumPy's solver may take. Layouts made by slicing need a handful.
_EFFORT = 1_000_000
_FAR_FROM_ZERO = 1 << 56


class Hazard(NamedTuple):
    """Two slots whose extents meet if ``out`` starts between ``low`` and ``high`` bytes later."""

    out: int
    other: int
    low: int
    high: int
    #: At a distance of 0 the call would be in place.
    may_coincide: bool


def extent(spec: Spec) -> tuple[int, int]:
    """The bytes that a non-empty array spans, as a half-open range around its first element."""
    reaches = [(size - 1) * step for size, step in zip(spec.shape, spec.strides, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + spec.dtype.size


def same_elements(a: Spec, b: Spec) -> bool:
    """Whether the two would be the same array if they started at the same address."""
    return (a.dtype.size, a.shape) == (b.dtype.size, b.shape) and all(
        size == 1 or one == other
        for size, one, other in zip(a.shape, a.strides, b.strides, strict=True)
    )


def share_memory(a: Spec, b: Spec, distance: int) -> bool:
    """Whether a byte belongs to both, when ``b`` starts ``distance`` bytes after ``a``."""
    (a_low, a_high), (b_low, b_high) = extent(a), extent(b)
    if not a_low - b_high < distance < a_high - b_low:
        return False
    return _intersect(
        _phantom(0, a.shape, a.strides, a.dtype.size),
        _phantom(distance, b.shape, b.strides, b.dtype.size),
    )


def refuse_if_it_overlaps_itself(spec: Spec) -> None:
    """Where each stride steps over all the smaller ones, as slicing leaves them, it cannot."""
    reach = spec.dtype.size
    axes = [(abs(step), n) for n, step in zip(spec.shape, spec.strides, strict=True) if n > 1]
    for step, size in sorted(axes, key=lambda axis: axis[0]):
        if step < reach and 0 not in spec.shape:
            return later(_search_for_collisions, spec)
        reach += step * (size - 1)
    return None


def _search_for_collisions(spec: Spec) -> None:
    shape, strides, itemsize = spec.shape, spec.strides, spec.dtype.size
    # Two elements that collide differ first on some axis; by translation, one has index 0 there.
    if any(
        _intersect(
            _phantom(0, shape[axis + 1 :], strides[axis + 1 :], itemsize),
            _phantom(strides[axis], (size - 1, *shape[axis + 1 :]), strides[axis:], itemsize),
        )
        for axis, size in enumerate(shape)
        if size > 1
    ):
        raise ValueError(
            f"out overlaps itself (shape {shape}, strides {strides}); pass an array whose "
            "elements are all distinct"
        )


def _phantom(offset: int, shape: Shape, strides: Shape, itemsize: int) -> object:
    """An array at a made-up address, which NumPy compares but never reads."""
    return array_at(_FAR_FROM_ZERO + offset, shape, strides, itemsize)


def array_at(address: int, shape: Shape, strides: Shape, itemsize: int) -> HostArray:
    """A read-only NumPy array of opaque elements, over memory that it does not own."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def _intersect(a: object, b: object) -> bool:
    try:
        return bool(np.shares_memory(a, b, _EFFORT))  # type: ignore[arg-type,unused-ignore]
    except np.exceptions.TooHardError:
        return True
