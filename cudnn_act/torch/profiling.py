"""Events for torch's profiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cudnn_act.arrays.torch_internals import is_profiling, is_transformed


def profiled(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, which is the event ``cudnn_act::name`` while torch's profiler runs."""

    def kernel(*args: object, **kwargs: object) -> object:
        if not is_profiling() or is_transformed():  # a tracer would record the event as an op
            return function(*args, **kwargs)
        with torch.profiler.record_function(f"cudnn_act::{name}"):
            return function(*args, **kwargs)

    return kernel
