"""The modules. A twin inherits its ``torch.nn`` class, and computes ``forward`` by a kernel."""

# mypy: disable-error-code="no-any-return, attr-defined"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cudnn_act import ops
from cudnn_act.formula.channels import channel_shape, halves
from cudnn_act.formula.graph import Value
from cudnn_act.op import Op
from cudnn_act.ops.define import builtin
from cudnn_act.torch import kinks
from cudnn_act.torch.twins import (
    Attempt,
    FromResult,
    calling,
    has_kernels,
    is_dense_float,
    is_moderate,
    piecewise_twin_of,
    twin_of,
)

_hardtanh = calling(kinks.clip_with_flat_ends, "min_val", "max_val")
_softplus = calling(kinks.softplus, "beta", "threshold", has_inplace=False)


@builtin
def _glu_of_halves(x: Value) -> Any:
    up, gate = halves(x, interleaved=False)
    return ops.glu(gate, up)


def _along_dim(op: Op) -> Attempt:
    """The parent handles a ``dim`` that is None or out of range, and warns or raises as it does."""
    call = calling(op, "dim", has_inplace=False)

    def attempt(module: Any, x: Tensor) -> Tensor | None:
        if type(module.dim) is not int or not -x.dim() <= module.dim < x.dim():
            return None
        x = x.contiguous()  # as torch's result is, whatever its input
        return call(module, x.float() if x.is_cuda and _autocasts(x) else x)

    return attempt


class CELU(FromResult, nn.CELU):
    """``torch.nn.CELU``, computed by ``ca.celu``."""

    forward = twin_of(nn.CELU.forward, calling(ops.celu, "alpha"))


class ELU(FromResult, nn.ELU):
    """``torch.nn.ELU``, computed by ``ca.elu``."""

    forward = twin_of(nn.ELU.forward, calling(ops.elu, "alpha"))

    def _why_not_output(self) -> str | None:
        return "an alpha of 0 or more" if self.alpha < 0 else None


class GELU(nn.GELU):
    """``torch.nn.GELU``, computed by ``ca.gelu``."""

    forward = twin_of(nn.GELU.forward, lambda self, x: ops.gelu(x, self.approximate))


class GLU(nn.GLU):
    """``torch.nn.GLU``, computed by ``ca.glu``. The second half is the gate."""

    def _by_kernel(self, input: Tensor) -> Tensor:
        if (size := input.size(self.dim)) % 2:
            raise ValueError(f"GLU halves dimension {self.dim}, which must be even, got {size}")
        if input.requires_grad and self.dim in (-1, input.dim() - 1) and input.is_contiguous():
            return _glu_of_halves(input)  # whose gradient's halves need not be joined
        up, gate = input.chunk(2, self.dim)
        return ops.glu(gate, up)

    forward = twin_of(nn.GLU.forward, _by_kernel)


class Hardshrink(nn.Hardshrink):
    """``torch.nn.Hardshrink``, which is ``ca.shrink`` with its bound in the input's dtype."""

    def _by_kernel(self, input: Tensor) -> Tensor | None:
        return kinks.hardshrink(input, self.lambd, input.dtype) if is_moderate(self.lambd) else None

    forward = piecewise_twin_of(nn.Hardshrink.forward, _by_kernel)


class Hardsigmoid(FromResult, nn.Hardsigmoid):
    """``torch.nn.Hardsigmoid``, computed by ``ca.hardsigmoid`` with a slope of 1/6."""

    forward = piecewise_twin_of(nn.Hardsigmoid.forward, calling(kinks.hardsigmoid))


class Hardswish(nn.Hardswish):
    """``torch.nn.Hardswish``, computed by ``ca.hardswish``."""

    forward = piecewise_twin_of(nn.Hardswish.forward, calling(ops.hardswish))


class Hardtanh(FromResult, nn.Hardtanh):
    """``torch.nn.Hardtanh``, computed by ``ca.clip``."""

    def _by_kernel(self, input: Tensor) -> Tensor | None:
        low, high = self.min_val, self.max_val
        is_usual = is_moderate(low) and is_moderate(high) and low <= high
        return _hardtanh(self, input) if is_usual else None

    forward = piecewise_twin_of(nn.Hardtanh.forward, _by_kernel)


class LeakyReLU(FromResult, nn.LeakyReLU):
    """``torch.nn.LeakyReLU``, computed by ``ca.leaky_relu``."""

    forward = piecewise_twin_of(nn.LeakyReLU.forward, calling(kinks.leaky_relu, "negative_slope"))

    def _why_not_output(self) -> str | None:
        return "a negative_slope of 0 or more" if self.negative_slope < 0 else None


class LogSigmoid(nn.LogSigmoid):
    """``torch.nn.LogSigmoid``, computed by ``ca.logsigmoid``."""

    forward = twin_of(nn.LogSigmoid.forward, calling(ops.logsigmoid, has_inplace=False))


class LogSoftmax(FromResult, nn.LogSoftmax):
    """``torch.nn.LogSoftmax``, computed by ``ca.log_softmax``."""

    forward = twin_of(nn.LogSoftmax.forward, _along_dim(ops.log_softmax))


class Mish(nn.Mish):
    """``torch.nn.Mish``, computed by ``ca.mish``."""

    forward = twin_of(nn.Mish.forward, calling(ops.mish))


class PReLU(nn.PReLU):
    """``torch.nn.PReLU``, computed by ``ca.prelu``."""

    def _by_kernel(self, input: Tensor) -> Tensor | None:
        weight = self.weight  # a parametrization computes it anew for each read
        if not is_dense_float(weight) or weight.dim() > 1:
            return None
        slopes = weight.numel()
        if slopes != 1 and (input.dim() < 2 or input.size(1) != slopes):
            raise ValueError(
                f"PReLU has {slopes} slopes, so dimension 1 of its input must have that size, "
                f"got shape {tuple(input.shape)}"
            )
        if _autocasts(input):
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return ops.prelu(input, weight)

    forward = piecewise_twin_of(nn.PReLU.forward, _by_kernel, gains_in_training=True)


class ReLU(FromResult, nn.ReLU):
    """``torch.nn.ReLU``, computed by ``ca.relu``."""

    forward = piecewise_twin_of(nn.ReLU.forward, calling(kinks.relu))


class ReLU6(Hardtanh, nn.ReLU6):
    """``torch.nn.ReLU6``, which is a ``Hardtanh`` from 0 to 6."""


class SELU(FromResult, nn.SELU):
    """``torch.nn.SELU``, computed by ``ca.selu``."""

    forward = twin_of(nn.SELU.forward, calling(ops.selu))


class SiLU(nn.SiLU):
    """``torch.nn.SiLU``, computed by ``ca.silu``."""

    forward = twin_of(nn.SiLU.forward, calling(ops.silu))


class Sigmoid(FromResult, nn.Sigmoid):
    """``torch.nn.Sigmoid``, computed by ``ca.sigmoid``."""

    forward = twin_of(nn.Sigmoid.forward, calling(ops.sigmoid, has_inplace=False))


class Softmax(FromResult, nn.Softmax):
    """``torch.nn.Softmax``, computed by ``ca.softmax``."""

    forward = twin_of(nn.Softmax.forward, _along_dim(ops.softmax))


class Softplus(FromResult, nn.Softplus):
    """``torch.nn.Softplus``, computed by ``ca.softplus`` up to the threshold."""

    def _by_kernel(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.beta) or self.beta == 0:
            return None
        return _softplus(self, input.float() if input.is_cuda and _autocasts(input) else input)

    forward = twin_of(nn.Softplus.forward, _by_kernel)

    def _why_not_output(self) -> str | None:
        return "a threshold of 20 or more" if self.threshold < 20 else None


class Softshrink(nn.Softshrink):
    """``torch.nn.Softshrink``, which is ``ca.shrink`` with its bound as the bias."""

    def _by_kernel(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.lambd):
            return None
        if self.lambd < 0:
            raise ValueError(f"Softshrink's lambd must be 0 or more, got {self.lambd}")
        return kinks.softshrink(input, self.lambd, input.dtype, "cuda" if input.is_cuda else "cpu")

    forward = piecewise_twin_of(nn.Softshrink.forward, _by_kernel)


class Softsign(nn.Softsign):
    """``torch.nn.Softsign``, computed by ``ca.softsign``."""

    forward = twin_of(nn.Softsign.forward, calling(ops.softsign, has_inplace=False))


class Tanh(FromResult, nn.Tanh):
    """``torch.nn.Tanh``, computed by ``ca.tanh``."""

    forward = twin_of(nn.Tanh.forward, calling(ops.tanh, has_inplace=False))


class Tanhshrink(nn.Tanhshrink):
    """``torch.nn.Tanhshrink``, computed by ``ca.tanhshrink``."""

    forward = twin_of(nn.Tanhshrink.forward, calling(ops.tanhshrink, has_inplace=False))


def _threshold(self: Any, input: Tensor) -> Tensor:
    return torch.nn.functional.threshold(input, self.alpha, 0.0, self.inplace)


class ThresholdedReLU(FromResult):
    """``x`` if ``x > alpha``, else 0.

    >>> ThresholdedReLU()(torch.tensor([0.5, 1.5]))
    tensor([0.0000, 1.5000])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        inplace: bool = False,
        *,
        saves: Literal["input", "output"] = "input",
    ) -> None:
        super().__init__()
        self.alpha = alpha
        self.inplace = inplace
        self._save(saves)

    forward = twin_of(_threshold, calling(ops.thresholded_relu, "alpha"))

    def _why_not_output(self) -> str | None:
        return "an alpha of 0 or more" if self.alpha < 0 else None

    def extra_repr(self) -> str:
        shown = f"alpha={self.alpha}", "inplace=True" * self.inplace, super().extra_repr()
        return ", ".join(filter(None, shown))


class ScaleShift(nn.Module):
    """``x * weight + bias``, with learned channel arrays of ``shape`` laid along ``axis``.

    The weight starts as ones and the bias as zeros. ``ca.scale_shift`` says which shapes fit.

    >>> ScaleShift(3).weight.shape
    torch.Size([3])
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        axis: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.axis = axis
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        self.weight = nn.Parameter(torch.empty(sizes, device=device, dtype=dtype))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(torch.empty_like(self.weight)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript and fx know operators only, and torch has none with the channel rules.
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript skips only such a block
            if not isinstance(input, torch.fx.Proxy):
                return _scale_shift(input, self.weight, self.bias, self.axis)
        return torch.ops.cudnn_act.scale_shift(input, self.weight, self.bias, self.axis)

    def extra_repr(self) -> str:
        return f"{tuple(self.weight.shape)}, axis={self.axis}, bias={self.bias is not None}"


def _scale_shift(x: Tensor, weight: Tensor, bias: Tensor | None, axis: int) -> Tensor:
    """``ca.scale_shift``, by torch's ops on a device that has no kernels."""
    if not isinstance(x, Tensor) or x.is_cpu or not x.is_floating_point() or has_kernels(x):
        return ops.scale_shift(x, weight, bias, axis)
    shape = tuple(x.shape)
    y = x * weight.reshape(channel_shape(tuple(weight.shape), shape, axis, "weights"))
    if bias is not None:
        y = y + bias.reshape(channel_shape(tuple(bias.shape), shape, axis, "bias"))
    return y.to(x.dtype)


def _autocasts(x: Tensor) -> bool:
    """Whether autocast would convert ``x`` for an op that it has a rule for."""
    return (
        (x.is_cpu or x.is_cuda)
        and torch.is_autocast_enabled(x.device.type)
        and x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    )
