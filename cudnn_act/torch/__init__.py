"""For torch: a ``torch.compile`` backend, ``convert``, and twins of the ``torch.nn`` modules."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("cudnn_act.torch needs torch; install the [torch] extra") from error

from typing import TYPE_CHECKING

from cudnn_act.arrays import torch_internals
from cudnn_act.torch import compiler, stored  # noqa: F401
from cudnn_act.torch.conversion import convert, revert
from cudnn_act.torch.modules import (
    CELU,
    ELU,
    GELU,
    GLU,
    SELU,
    Hardshrink,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    ScaleShift,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Softshrink,
    Softsign,
    Tanh,
    Tanhshrink,
    ThresholdedReLU,
)

if TYPE_CHECKING:
    from cudnn_act.torch.compiler import backend
else:

    def __getattr__(name: str) -> object:
        """Dynamo is only loaded and set up when the backend is asked for, here or by its name."""
        if name != "backend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        torch_internals.trace_checkpoints_with_side_effects()
        return compiler.backend


__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "ScaleShift",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "ThresholdedReLU",
    "backend",
    "convert",
    "revert",
]
