"""One adapter per array library. Each is imported only when one of its arrays turns up."""

from __future__ import annotations

import numpy as np

from cudnn_act.arrays import numpy_arrays
from cudnn_act.arrays.base import ArrayLibrary


def library_of(value: object) -> ArrayLibrary | None:
    """The adapter for ``value``, or None if it is no array."""
    if isinstance(value, np.ndarray | list | tuple):
        return numpy_arrays.LIBRARY
    if isinstance(value, np.generic | str | type):
        return None
    classes = {(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__}
    if classes & {("torch", "Tensor"), ("torch", "SymInt"), ("torch", "SymFloat")}:
        from cudnn_act.arrays import torch_tensors

        return torch_tensors.LIBRARY
    if ("cupy", "ndarray") in classes:
        from cudnn_act.arrays import cupy_arrays

        return cupy_arrays.LIBRARY
    if classes & {("jax", "Array"), ("jax", "Tracer"), ("jaxlib", "ArrayImpl")}:
        from cudnn_act.arrays import jax_arrays

        return jax_arrays.LIBRARY
    if ("pyopencl", "Array") in classes:
        from cudnn_act.arrays import opencl_arrays

        return opencl_arrays.LIBRARY
    if ("dask", "Array") in classes:
        from cudnn_act.arrays import dask_arrays

        return dask_arrays.LIBRARY
    if _has(value, "__dlpack__") or _has(value, "__cuda_array_interface__"):
        from cudnn_act.arrays import foreign_arrays

        return foreign_arrays.LIBRARY
    return numpy_arrays.LIBRARY if numpy_arrays.can_convert(value) else None


def _has(value: object, name: str) -> bool:
    return hasattr(type(value), name) or hasattr(value, name)
