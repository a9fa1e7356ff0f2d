"""The frontend of JAX tracers and sharded arrays. A call becomes the primitive, with JAX's own
reshapes and sums around it.
"""

from __future__ import annotations

from typing import Any

import jax
from jax import numpy as jnp

from cudnn_act.arrays import library_of
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.frameworks.broadcasting import Broadcasting
from cudnn_act.frameworks.jax.primitive import bind
from cudnn_act.frameworks.jax.types import JAX
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape

ARRAYS = (
    "JAX tracers or sharded arrays; call it on arrays of one device, outside jax.jit, grad and vmap"
)


def forward(operation: Operation, values: Values, options: Options) -> object:
    results = bind(operation, values := _admit(values, options), options.backend)
    return tuple(results) if JAX.trace(operation, values).is_tuple else results[0]


def backward(operation: Operation, dy: Any, values: Values, wrt: Wrt, options: Options) -> object:
    call = Broadcasting(JAX, operation, values := _admit(values, options))
    is_tuple = call.trace.is_tuple and isinstance(dy, tuple | list)
    dys = _admit(tuple(dy) if is_tuple else (dy,), options)
    return call.backward(JAX.array_dys(operation, values, dys, _full), is_tuple, wrt)


def _full(shape: Shape, number: float, dtype: DType, beside: object) -> object:
    return jnp.full(shape, number, dtype.numpy)  # JAX moves it to the other arrays


def _admit(values: Values, options: Options) -> Values:
    """``values``, with every array one of JAX's."""
    for name in ("out", "stream"):
        if getattr(options, name) is not None:
            raise ValueError(f"{name}= cannot be used with {ARRAYS}")
    return tuple(
        value
        if isinstance(value, jax.Array) or not (library := library_of(value))
        else jnp.array(library.download(value))
        for value in values
    )
