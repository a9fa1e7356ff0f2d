"""The route of the JAX arrays that are not one block of memory: tracers and sharded arrays."""

from __future__ import annotations

from typing import Any

import jax
from jax import numpy as jnp

from cudnn_act.arrays import library_of
from cudnn_act.calls.broadcasting import Broadcasting
from cudnn_act.calls.operation import Operation, Options, Values, Wrt
from cudnn_act.jax.primitive import bind
from cudnn_act.jax.types import ARRAYS


class Tracing:
    """Turns a call into the primitive, and JAX's own reshapes and sums around it."""

    arrays = (
        "JAX tracers or sharded arrays; "
        "call it on arrays of one device, outside jax.jit, grad and vmap"
    )

    def forward(self, operation: Operation, values: Values, options: Options) -> object:
        results = bind(operation, values := self._admit(values, options), options.backend)
        return tuple(results) if operation.trace(ARRAYS.abstracted(values)).is_tuple else results[0]

    def backward(
        self, operation: Operation, dy: Any, values: Values, wrt: Wrt, options: Options
    ) -> object:
        call = Broadcasting(ARRAYS, operation, self._admit(values, options))
        if call.trace.is_tuple and isinstance(dy, tuple | list):
            return call.backward(self._admit(tuple(dy), options), wrt)
        return call.backward(self._admit((dy,), options)[0], wrt)

    def _admit(self, values: Values, options: Options) -> Values:
        """``values``, with every array one of JAX's."""
        for name in ("out", "stream"):
            if getattr(options, name) is not None:
                raise ValueError(f"{name}= cannot be used with {self.arrays}")
        return tuple(
            value
            if isinstance(value, jax.Array) or not (library := library_of(value))
            else jnp.array(library.download(value))
            for value in values
        )
