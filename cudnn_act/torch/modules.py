"""The modules. A twin inherits its ``torch.nn`` class, and computes ``forward`` by a kernel."""

# mypy: disable-error-code="no-any-return, attr-defined"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from cudnn_act import ops
from cudnn_act.formula.channels import channel_shape
from cudnn_act.torch import functions, kinks
from cudnn_act.torch.twins import (
    FromResult,
    Kernel,
    has_kernels,
    is_dense_float,
    is_moderate,
    twin_of,
)

_celu = Kernel(ops.celu)
_elu = Kernel(ops.elu)
_hardshrink = Kernel(kinks.hardshrink)
_hardsigmoid = Kernel(kinks.hardsigmoid, mode="hardsigmoid")
_hardswish = Kernel(ops.hardswish)
_hardtanh = Kernel(functions.clip_with_flat_ends, mode="clip")
_leaky_relu = Kernel(ops.leaky_relu)
_mish = Kernel(ops.mish)
_relu = Kernel(ops.relu)
_selu = Kernel(ops.selu)
_sigmoid = Kernel(ops.sigmoid)
_silu = Kernel(ops.silu)
_softplus = Kernel(functions.softplus_with_threshold)
_tanh = Kernel(ops.tanh)
_thresholded_relu = Kernel(ops.thresholded_relu)
_gelu = Kernel(ops.gelu)
_logsigmoid = Kernel(ops.logsigmoid)
_softshrink = Kernel(kinks.softshrink)
_softsign = Kernel(ops.softsign)
_tanhshrink = Kernel(ops.tanhshrink)


class CELU(FromResult, nn.CELU):
    """``torch.nn.CELU``, computed by ``ca.celu``."""

    _saves_output_in_place = True

    @twin_of(nn.CELU.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.alpha):
            return None
        return _celu(input, self.alpha, inplace=self.inplace, from_result=self._from_result())


class ELU(FromResult, nn.ELU):
    """``torch.nn.ELU``, computed by ``ca.elu``."""

    _saves_output_in_place = True

    @twin_of(nn.ELU.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.alpha):
            return None
        return _elu(input, self.alpha, inplace=self.inplace, from_result=self._from_result())

    def _why_not_output(self) -> str | None:
        return "an alpha of 0 or more" if self.alpha < 0 else None


class GELU(nn.GELU):
    """``torch.nn.GELU``, computed by ``ca.gelu``."""

    @twin_of(nn.GELU.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _gelu(input, self.approximate)


class GLU(nn.GLU):
    """``torch.nn.GLU``, computed by ``ca.glu``. The second half is the gate."""

    @twin_of(nn.GLU.forward)
    def forward(self, input: Tensor) -> Tensor:
        if (size := input.size(self.dim)) % 2:
            raise ValueError(f"GLU halves dimension {self.dim}, which must be even, got {size}")
        up, gate = input.chunk(2, self.dim)
        return ops.glu(gate, up)


class Hardshrink(nn.Hardshrink):
    """``torch.nn.Hardshrink``, which is ``ca.shrink`` with its bound in the input's dtype."""

    @twin_of(nn.Hardshrink.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        return _hardshrink(input, self.lambd, input.dtype) if is_moderate(self.lambd) else None


class Hardsigmoid(FromResult, nn.Hardsigmoid):
    """``torch.nn.Hardsigmoid``, computed by ``ca.hardsigmoid`` with a slope of 1/6."""

    @twin_of(nn.Hardsigmoid.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _hardsigmoid(input, inplace=self.inplace, from_result=self._from_result())


class Hardswish(nn.Hardswish):
    """``torch.nn.Hardswish``, computed by ``ca.hardswish``."""

    @twin_of(nn.Hardswish.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _hardswish(input, inplace=self.inplace)


class Hardtanh(FromResult, nn.Hardtanh):
    """``torch.nn.Hardtanh``, computed by ``ca.clip``."""

    @twin_of(nn.Hardtanh.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        low, high = self.min_val, self.max_val
        if not (is_moderate(low) and is_moderate(high) and low <= high):
            return None
        return _hardtanh(input, low, high, inplace=self.inplace, from_result=self._from_result())


class LeakyReLU(FromResult, nn.LeakyReLU):
    """``torch.nn.LeakyReLU``, computed by ``ca.leaky_relu``."""

    _saves_output_in_place = True

    @twin_of(nn.LeakyReLU.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.negative_slope):
            return None
        return _leaky_relu(
            input, self.negative_slope, inplace=self.inplace, from_result=self._from_result()
        )

    def _why_not_output(self) -> str | None:
        return "a negative_slope of 0 or more" if self.negative_slope < 0 else None


class LogSigmoid(nn.LogSigmoid):
    """``torch.nn.LogSigmoid``, computed by ``ca.logsigmoid``."""

    @twin_of(nn.LogSigmoid.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _logsigmoid(input)


class Mish(nn.Mish):
    """``torch.nn.Mish``, computed by ``ca.mish``."""

    @twin_of(nn.Mish.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _mish(input, inplace=self.inplace)


class PReLU(nn.PReLU):
    """``torch.nn.PReLU``, computed by ``ca.prelu``."""

    @twin_of(nn.PReLU.forward)
    def forward(self, input: Tensor) -> Tensor | None:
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


class ReLU(FromResult, nn.ReLU):
    """``torch.nn.ReLU``, computed by ``ca.relu``."""

    @twin_of(nn.ReLU.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _relu(input, inplace=self.inplace, from_result=self._from_result())


class ReLU6(Hardtanh, nn.ReLU6):
    """``torch.nn.ReLU6``, which is a ``Hardtanh`` from 0 to 6."""


class SELU(FromResult, nn.SELU):
    """``torch.nn.SELU``, computed by ``ca.selu``."""

    _saves_output_in_place = True

    @twin_of(nn.SELU.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _selu(input, inplace=self.inplace, from_result=self._from_result())


class SiLU(nn.SiLU):
    """``torch.nn.SiLU``, computed by ``ca.silu``."""

    @twin_of(nn.SiLU.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _silu(input, inplace=self.inplace)


class Sigmoid(FromResult, nn.Sigmoid):
    """``torch.nn.Sigmoid``, computed by ``ca.sigmoid``."""

    @twin_of(nn.Sigmoid.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _sigmoid(input, from_result=self._from_result())


class Softplus(FromResult, nn.Softplus):
    """``torch.nn.Softplus``, computed by ``ca.softplus`` up to the threshold."""

    @twin_of(nn.Softplus.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        if not (is_moderate(self.beta) and is_moderate(self.threshold)) or self.beta == 0:
            return None
        if input.is_cuda and _autocasts(input):
            input = input.float()
        return _softplus(input, self.beta, self.threshold, from_result=self._from_result())

    def _why_not_output(self) -> str | None:
        return "a threshold of 20 or more" if self.threshold < 20 else None


class Softshrink(nn.Softshrink):
    """``torch.nn.Softshrink``, which is ``ca.shrink`` with its bound as the bias."""

    @twin_of(nn.Softshrink.forward)
    def forward(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.lambd):
            return None
        if self.lambd < 0:
            raise ValueError(f"Softshrink's lambd must be 0 or more, got {self.lambd}")
        return _softshrink(input, self.lambd, input.dtype, "cuda" if input.is_cuda else "cpu")


class Softsign(nn.Softsign):
    """``torch.nn.Softsign``, computed by ``ca.softsign``."""

    @twin_of(nn.Softsign.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _softsign(input)


class Tanh(FromResult, nn.Tanh):
    """``torch.nn.Tanh``, computed by ``ca.tanh``."""

    @twin_of(nn.Tanh.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _tanh(input, from_result=self._from_result())


class Tanhshrink(nn.Tanhshrink):
    """``torch.nn.Tanhshrink``, computed by ``ca.tanhshrink``."""

    @twin_of(nn.Tanhshrink.forward)
    def forward(self, input: Tensor) -> Tensor:
        return _tanhshrink(input)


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

    @twin_of(_threshold)
    def forward(self, input: Tensor) -> Tensor | None:
        if not is_moderate(self.alpha):
            return None
        return _thresholded_relu(
            input, self.alpha, inplace=self.inplace, from_result=self._from_result()
        )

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
