"""One adapter per array library. Each is imported only when one of its arrays turns up."""

from __future__ import annotations

import importlib

from cudnn_act.arrays.base import Library

#: The adapter module for each array class, by top-level package and class name.
_ADAPTERS = {
    ("numpy", "ndarray"): "numpy_arrays",
    ("builtins", "list"): "numpy_arrays",
    ("builtins", "tuple"): "numpy_arrays",
    ("cupy", "ndarray"): "cupy_arrays",
    ("torch", "Tensor"): "torch_tensors",
    ("jax", "Array"): "jax_arrays",
    ("jax", "Tracer"): "jax_arrays",
    ("jaxlib", "ArrayImpl"): "jax_arrays",
    ("pyopencl", "Array"): "opencl_arrays",
    ("dask", "Array"): "dask_arrays",
}
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__")


def library_of(value: object) -> Library | None:
    """The adapter for ``value``, or None if it is no array."""
    keys = [(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__]
    name = next((_ADAPTERS[key] for key in keys if key in _ADAPTERS), None)
    if name is None and any(hasattr(type(value), p) or hasattr(value, p) for p in _PROTOCOLS):
        name = "foreign_arrays"
    if name is None:
        return None
    library: Library = importlib.import_module(f"{__name__}.{name}").LIBRARY
    return library
