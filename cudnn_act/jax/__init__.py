"""Ops under JAX's transforms and on sharded arrays: one primitive, which runs on XLA's buffers."""

from cudnn_act.jax.route import Tracing

__all__ = ["Tracing"]
