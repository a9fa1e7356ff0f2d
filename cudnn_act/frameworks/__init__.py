"""Calls on JAX and Dask arrays, and the parts of that work which ``torch/`` shares."""
