"""For torch: ``optimize``, its ``torch.compile`` backend, ``convert``, and twins of modules."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("cudnn_act.torch needs torch; install the [torch] extra") from error

from cudnn_act.torch import stored  # noqa: F401
from cudnn_act.torch.compiler import backend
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
from cudnn_act.torch.optimizing import optimize
from cudnn_act.torch.reporting import report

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
    "optimize",
    "report",
    "revert",
]
