"""Which of torch's devices this library's kernels can run on. On the others, torch's ops run."""

from __future__ import annotations

import functools
import warnings

import torch

from cudnn_act.calls import dispatch
from cudnn_act.devices.cuda import INSTALL
from cudnn_act.errors import BackendUnavailableError


def has_kernels(device: torch.device) -> bool:
    """True for the CPU, and for an NVIDIA GPU if the CUDA backend works. If not, it warns once."""
    if device.type == "cuda":
        return not torch.version.hip and _cuda_works()
    return device.type == "cpu"


@functools.cache
def _cuda_works() -> bool:
    try:
        dispatch.backend("cuda").check()
    except BackendUnavailableError as error:
        # The extra must bring the same major version of CUDA's libraries as torch does.
        major = int((torch.version.cuda or "12").partition(".")[0])
        extra = "cu13" if major >= 13 else "cu12"
        problem = str(error).removesuffix(f"; {INSTALL}")
        warnings.warn(
            f"cudnn_act leaves CUDA tensors to torch's own ops, because {problem}. "
            f"With this build of torch, its kernels need the [{extra}] extra",
            RuntimeWarning,
            stacklevel=3,
        )
        return False
    return True
