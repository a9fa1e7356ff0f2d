"""Ops under JAX's transforms and on sharded arrays: one primitive, which runs on XLA's buffers."""
