"""Reusing the memory of a large result on the host once its user has let go of it.

The system clears fresh pages, which takes about as long as a kernel does.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from cudnn_act.onnx.assignments import FusedGroup

#: Below this, the C library keeps freed memory for reuse itself.
_WORTHWHILE = 16 << 20


class _Lease:
    """The base of an array that is handed out, and so of every view that is made of it."""

    def __init__(self, array: Any) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array = array


class Recycler:
    """Runs one kernel, and holds at most one spare result for it."""

    def __init__(self, kernel: FusedGroup) -> None:
        self._kernel = kernel
        self._spare: collections.deque[tuple[object, Any]] = collections.deque(maxlen=1)

    def __call__(self, like: Any, arguments: Sequence[Any]) -> Any:
        layout = [(a.shape, a.strides) for a in arguments if isinstance(a, np.ndarray)]
        try:
            made_for, spare = self._spare.pop()
        except IndexError:
            made_for = spare = None
        result = self._kernel(like, arguments, spare if made_for == layout else None)
        if not isinstance(result, np.ndarray) or result.nbytes < _WORTHWHILE:
            return result
        lease = _Lease(result)
        weakref.finalize(lease, self._spare.append, (layout, result))
        return np.asarray(lease).view(result.dtype)
