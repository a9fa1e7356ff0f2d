# Written by tools/stubs.py.
# mypy: disable-error-code="assignment, misc, override"
from collections.abc import Sequence
from typing import Any, Generic, Literal, SupportsFloat, TypedDict, TypeVar, Unpack

from cudnn_act.devices.base import StreamLike
from cudnn_act.op import Op
from cudnn_act.ops.modes import Mode
from cudnn_act.plan import Explanation, Plan

__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cast",
    "ceil",
    "celu",
    "clamped_swiglu",
    "clip",
    "clipped_relu",
    "cos",
    "cosh",
    "cross_entropy",
    "dequantize",
    "elu",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fma",
    "geglu",
    "gelu",
    "gelu_and_mul",
    "glu",
    "hardsigmoid",
    "hardswish",
    "identity",
    "layer_norm",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "logsigmoid",
    "maximum",
    "minimum",
    "mish",
    "power",
    "prelu",
    "quantize",
    "quantize_dynamic",
    "quick_gelu",
    "reciprocal",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "reglu",
    "relu",
    "relu2",
    "relu6",
    "rms_norm",
    "rope",
    "round",
    "rsqrt",
    "scale_shift",
    "selu",
    "shrink",
    "sigmoid",
    "sign",
    "silu",
    "silu_and_mul",
    "sin",
    "sinh",
    "snake",
    "softmax",
    "softplus",
    "softsign",
    "sqrt",
    "squareplus",
    "stop_gradient",
    "swiglu",
    "swish",
    "tan",
    "tanh",
    "tanhshrink",
    "thresholded_relu",
    "where",
    "xielu",
]

_Result = TypeVar("_Result")

class _Options(TypedDict, total=False):
    out: object
    stream: StreamLike | None
    backend: str | None

class _BackwardOptions(_Options, total=False):
    wrt: str | tuple[str, ...] | None

class ActivationMode(Mode):
    IDENTITY = "identity"
    RELU = "relu"
    CLIPPED_RELU = "clipped_relu"
    RELU6 = "relu6"
    RELU2 = "relu2"
    CLIP = "clip"
    LEAKY_RELU = "leaky_relu"
    THRESHOLDED_RELU = "thresholded_relu"
    SHRINK = "shrink"
    HARDSIGMOID = "hardsigmoid"
    HARDSWISH = "hardswish"
    SOFTSIGN = "softsign"
    SQUAREPLUS = "squareplus"
    ELU = "elu"
    SELU = "selu"
    CELU = "celu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    TANHSHRINK = "tanhshrink"
    SOFTPLUS = "softplus"
    LOGSIGMOID = "logsigmoid"
    SILU = "silu"
    SWISH = "swish"
    QUICK_GELU = "quick_gelu"
    GELU = "gelu"
    MISH = "mish"

class _CallAbs(Generic[_Result]):
    def __call__(self, x: object, **options: Unpack[_Options]) -> _Result: ...

class _LikeAbs(_CallAbs[Any], Op):
    bind: _CallAbs[Plan]
    explain: _CallAbs[Explanation]
    def backward(self, dy: object, /, x: object, **options: Unpack[_BackwardOptions]) -> Any: ...

class _CallCast(Generic[_Result]):
    def __call__(self, x: object, dtype: object, **options: Unpack[_Options]) -> _Result: ...

class _LikeCast(_CallCast[Any], Op):
    bind: _CallCast[Plan]
    explain: _CallCast[Explanation]
    def backward(
        self, dy: object, /, x: object, dtype: object, **options: Unpack[_BackwardOptions]
    ) -> Any: ...

class _CallCelu(Generic[_Result]):
    def __call__(
        self, x: object, alpha: SupportsFloat = 1.0, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeCelu(_CallCelu[Any], Op):
    bind: _CallCelu[Plan]
    explain: _CallCelu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 1.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallClampedSwiglu(Generic[_Result]):
    def __call__(
        self,
        gate: object,
        up: object,
        limit: SupportsFloat = 7.0,
        alpha: SupportsFloat = 1.702,
        shift: SupportsFloat = 1.0,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeClampedSwiglu(_CallClampedSwiglu[Any], Op):
    bind: _CallClampedSwiglu[Plan]
    explain: _CallClampedSwiglu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object,
        limit: SupportsFloat = 7.0,
        alpha: SupportsFloat = 1.702,
        shift: SupportsFloat = 1.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallClip(Generic[_Result]):
    def __call__(
        self,
        x: object,
        min: SupportsFloat = ...,
        max: SupportsFloat = ...,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeClip(_CallClip[Any], Op):
    bind: _CallClip[Plan]
    explain: _CallClip[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        min: SupportsFloat = ...,
        max: SupportsFloat = ...,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallClippedRelu(Generic[_Result]):
    def __call__(
        self, x: object, ceiling: SupportsFloat = 6.0, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeClippedRelu(_CallClippedRelu[Any], Op):
    bind: _CallClippedRelu[Plan]
    explain: _CallClippedRelu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        ceiling: SupportsFloat = 6.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallCrossEntropy(Generic[_Result]):
    def __call__(
        self,
        logits: object,
        labels: object,
        ignore_index: int = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
        label_smoothing: SupportsFloat = 0.0,
        axis: int = -1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeCrossEntropy(_CallCrossEntropy[Any], Op):
    bind: _CallCrossEntropy[Plan]
    explain: _CallCrossEntropy[Explanation]
    def backward(
        self,
        dy: object,
        /,
        logits: object,
        labels: object,
        ignore_index: int = -100,
        reduction: Literal["mean", "sum", "none"] = "mean",
        label_smoothing: SupportsFloat = 0.0,
        axis: int = -1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallDequantize(Generic[_Result]):
    def __call__(
        self,
        q: object,
        scale: object,
        zero_point: object = 0,
        axis: int = 1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeDequantize(_CallDequantize[Any], Op):
    bind: _CallDequantize[Plan]
    explain: _CallDequantize[Explanation]
    def backward(
        self,
        dy: object,
        /,
        q: object,
        scale: object,
        zero_point: object = 0,
        axis: int = 1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallExp(Generic[_Result]):
    def __call__(
        self,
        x: object,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeExp(_CallExp[Any], Op):
    bind: _CallExp[Plan]
    explain: _CallExp[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallFma(Generic[_Result]):
    def __call__(self, a: object, b: object, c: object, **options: Unpack[_Options]) -> _Result: ...

class _LikeFma(_CallFma[Any], Op):
    bind: _CallFma[Plan]
    explain: _CallFma[Explanation]
    def backward(
        self, dy: object, /, a: object, b: object, c: object, **options: Unpack[_BackwardOptions]
    ) -> Any: ...

class _CallGeglu(Generic[_Result]):
    def __call__(
        self,
        gate: object,
        up: object,
        approximate: Literal["none", "tanh"] = "none",
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeGeglu(_CallGeglu[Any], Op):
    bind: _CallGeglu[Plan]
    explain: _CallGeglu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object,
        approximate: Literal["none", "tanh"] = "none",
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallGelu(Generic[_Result]):
    def __call__(
        self, x: object, approximate: Literal["none", "tanh"] = "none", **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeGelu(_CallGelu[Any], Op):
    bind: _CallGelu[Plan]
    explain: _CallGelu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        approximate: Literal["none", "tanh"] = "none",
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallGlu(Generic[_Result]):
    def __call__(self, gate: object, up: object, **options: Unpack[_Options]) -> _Result: ...

class _LikeGlu(_CallGlu[Any], Op):
    bind: _CallGlu[Plan]
    explain: _CallGlu[Explanation]
    def backward(
        self, dy: object, /, gate: object, up: object, **options: Unpack[_BackwardOptions]
    ) -> Any: ...

class _CallHardsigmoid(Generic[_Result]):
    def __call__(
        self,
        x: object,
        alpha: SupportsFloat = 0.2,
        beta: SupportsFloat = 0.5,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeHardsigmoid(_CallHardsigmoid[Any], Op):
    bind: _CallHardsigmoid[Plan]
    explain: _CallHardsigmoid[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 0.2,
        beta: SupportsFloat = 0.5,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallLayerNorm(Generic[_Result]):
    def __call__(
        self,
        x: object,
        weight: object = None,
        bias: object = None,
        eps: SupportsFloat = 1e-05,
        axis: int | Sequence[int] | None = -1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeLayerNorm(_CallLayerNorm[Any], Op):
    bind: _CallLayerNorm[Plan]
    explain: _CallLayerNorm[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        weight: object = None,
        bias: object = None,
        eps: SupportsFloat = 1e-05,
        axis: int | Sequence[int] | None = -1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallLeakyRelu(Generic[_Result]):
    def __call__(
        self, x: object, alpha: SupportsFloat = 0.01, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeLeakyRelu(_CallLeakyRelu[Any], Op):
    bind: _CallLeakyRelu[Plan]
    explain: _CallLeakyRelu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 0.01,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallLogSoftmax(Generic[_Result]):
    def __call__(
        self, x: object, axis: int | Sequence[int] | None = -1, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeLogSoftmax(_CallLogSoftmax[Any], Op):
    bind: _CallLogSoftmax[Plan]
    explain: _CallLogSoftmax[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        axis: int | Sequence[int] | None = -1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallMaximum(Generic[_Result]):
    def __call__(self, a: object, b: object, **options: Unpack[_Options]) -> _Result: ...

class _LikeMaximum(_CallMaximum[Any], Op):
    bind: _CallMaximum[Plan]
    explain: _CallMaximum[Explanation]
    def backward(
        self, dy: object, /, a: object, b: object, **options: Unpack[_BackwardOptions]
    ) -> Any: ...

class _CallPower(Generic[_Result]):
    def __call__(
        self,
        x: object,
        exponent: SupportsFloat = 1.0,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikePower(_CallPower[Any], Op):
    bind: _CallPower[Plan]
    explain: _CallPower[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        exponent: SupportsFloat = 1.0,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallPrelu(Generic[_Result]):
    def __call__(
        self, x: object, slope: object, axis: int = 1, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikePrelu(_CallPrelu[Any], Op):
    bind: _CallPrelu[Plan]
    explain: _CallPrelu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        slope: object,
        axis: int = 1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallQuantize(Generic[_Result]):
    def __call__(
        self,
        x: object,
        scale: object,
        zero_point: object = 0,
        dtype: object = "int8",
        axis: int = 1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeQuantize(_CallQuantize[Any], Op):
    bind: _CallQuantize[Plan]
    explain: _CallQuantize[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        scale: object,
        zero_point: object = 0,
        dtype: object = "int8",
        axis: int = 1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallQuantizeDynamic(Generic[_Result]):
    def __call__(
        self,
        x: object,
        dtype: object = "float8_e4m3fn",
        axis: int | Sequence[int] | None = -1,
        floor: SupportsFloat = 1e-10,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeQuantizeDynamic(_CallQuantizeDynamic[Any], Op):
    bind: _CallQuantizeDynamic[Plan]
    explain: _CallQuantizeDynamic[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        dtype: object = "float8_e4m3fn",
        axis: int | Sequence[int] | None = -1,
        floor: SupportsFloat = 1e-10,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallRmsNorm(Generic[_Result]):
    def __call__(
        self,
        x: object,
        weight: object = None,
        eps: SupportsFloat = 1e-06,
        axis: int | Sequence[int] | None = -1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeRmsNorm(_CallRmsNorm[Any], Op):
    bind: _CallRmsNorm[Plan]
    explain: _CallRmsNorm[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        weight: object = None,
        eps: SupportsFloat = 1e-06,
        axis: int | Sequence[int] | None = -1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallRope(Generic[_Result]):
    def __call__(
        self,
        x: object,
        cos: object,
        sin: object,
        interleaved: bool = False,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeRope(_CallRope[Any], Op):
    bind: _CallRope[Plan]
    explain: _CallRope[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        cos: object,
        sin: object,
        interleaved: bool = False,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallScaleShift(Generic[_Result]):
    def __call__(
        self,
        x: object,
        weights: object = None,
        bias: object = None,
        axis: int = 1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeScaleShift(_CallScaleShift[Any], Op):
    bind: _CallScaleShift[Plan]
    explain: _CallScaleShift[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        weights: object = None,
        bias: object = None,
        axis: int = 1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallSelu(Generic[_Result]):
    def __call__(
        self,
        x: object,
        alpha: SupportsFloat = 1.6732632423543772,
        gamma: SupportsFloat = 1.0507009873554805,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeSelu(_CallSelu[Any], Op):
    bind: _CallSelu[Plan]
    explain: _CallSelu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 1.6732632423543772,
        gamma: SupportsFloat = 1.0507009873554805,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallShrink(Generic[_Result]):
    def __call__(
        self,
        x: object,
        lambd: SupportsFloat = 0.5,
        bias: SupportsFloat = 0.0,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeShrink(_CallShrink[Any], Op):
    bind: _CallShrink[Plan]
    explain: _CallShrink[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        lambd: SupportsFloat = 0.5,
        bias: SupportsFloat = 0.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallSnake(Generic[_Result]):
    def __call__(
        self,
        x: object,
        alpha: object,
        beta: object = None,
        axis: int = 1,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeSnake(_CallSnake[Any], Op):
    bind: _CallSnake[Plan]
    explain: _CallSnake[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: object,
        beta: object = None,
        axis: int = 1,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallSoftplus(Generic[_Result]):
    def __call__(
        self, x: object, beta: SupportsFloat = 1.0, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeSoftplus(_CallSoftplus[Any], Op):
    bind: _CallSoftplus[Plan]
    explain: _CallSoftplus[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        beta: SupportsFloat = 1.0,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallSquareplus(Generic[_Result]):
    def __call__(
        self, x: object, b: SupportsFloat = 4.0, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeSquareplus(_CallSquareplus[Any], Op):
    bind: _CallSquareplus[Plan]
    explain: _CallSquareplus[Explanation]
    def backward(
        self, dy: object, /, x: object, b: SupportsFloat = 4.0, **options: Unpack[_BackwardOptions]
    ) -> Any: ...

class _CallWhere(Generic[_Result]):
    def __call__(
        self, condition: object, a: object, b: object, **options: Unpack[_Options]
    ) -> _Result: ...

class _LikeWhere(_CallWhere[Any], Op):
    bind: _CallWhere[Plan]
    explain: _CallWhere[Explanation]
    def backward(
        self,
        dy: object,
        /,
        condition: object,
        a: object,
        b: object,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

class _CallXielu(Generic[_Result]):
    def __call__(
        self,
        x: object,
        alpha_p: object,
        alpha_n: object,
        beta: SupportsFloat = 0.5,
        eps: SupportsFloat = -1e-06,
        **options: Unpack[_Options],
    ) -> _Result: ...

class _LikeXielu(_CallXielu[Any], Op):
    bind: _CallXielu[Plan]
    explain: _CallXielu[Explanation]
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha_p: object,
        alpha_n: object,
        beta: SupportsFloat = 0.5,
        eps: SupportsFloat = -1e-06,
        **options: Unpack[_BackwardOptions],
    ) -> Any: ...

abs: _LikeAbs
"""The absolute value."""
acos: _LikeAbs
"""The inverse cosine."""
acosh: _LikeAbs
"""The inverse hyperbolic cosine."""
asin: _LikeAbs
"""The inverse sine."""
asinh: _LikeAbs
"""The inverse hyperbolic sine."""
atan: _LikeAbs
"""The inverse tangent."""
atanh: _LikeAbs
"""The inverse hyperbolic tangent."""
cast: _LikeCast
"""``x`` rounded once to a float dtype, to nearest even. As a result it has that dtype."""
ceil: _LikeAbs
"""The smallest integer not below ``x``."""
celu: _LikeCelu
"""Continuously differentiable ELU: ``x`` if ``x > 0``, else ``alpha * expm1(x / alpha)``."""
clamped_swiglu: _LikeClampedSwiglu
"""``swish(min(gate, limit), alpha) * (clip(up, -limit, limit) + shift)``, as in gpt-oss."""
clip: _LikeClip
"""``x`` limited to ``[min, max]``. Where ``min > max``, ``max`` wins."""
clipped_relu: _LikeClippedRelu
"""ReLU with a ceiling: ``min(max(x, 0), ceiling)``."""
cos: _LikeAbs
"""The cosine."""
cosh: _LikeAbs
"""The hyperbolic cosine."""
cross_entropy: _LikeCrossEntropy
"""``-log_softmax(logits, axis)`` at each row's label, reduced over the rows as in torch."""
dequantize: _LikeDequantize
"""``(q - zero_point) * scale``, for an 8-bit array or what ``quantize`` gives."""
elu: _LikeCelu
"""Exponential linear unit: ``x`` if ``x > 0``, else ``alpha * expm1(x)``."""
erf: _LikeAbs
"""The error function."""
exp: _LikeExp
"""``e ** (scale * x + shift)``."""
expm1: _LikeAbs
"""``exp(x) - 1``, accurate near 0."""
floor: _LikeAbs
"""The largest integer not above ``x``."""
fma: _LikeFma
"""``a * b + c``, rounded once."""
geglu: _LikeGeglu
"""``gelu(gate, approximate) * up``."""
gelu: _LikeGelu
"""Gaussian error linear unit: ``x * Phi(x)``, or with ``"tanh"`` the usual approximation."""
gelu_and_mul: _LikeGelu
"""``geglu`` of the two halves of the last axis, the gate first."""
glu: _LikeGlu
"""``sigmoid(gate) * up``."""
hardsigmoid: _LikeHardsigmoid
"""``clip(fma(alpha, x, beta), 0, 1)``. The defaults are ONNX's; torch has ``alpha=1/6``."""
hardswish: _LikeAbs
"""``x * relu6(x + 3) / 6``."""
identity: _LikeAbs
"""``x``, unchanged."""
layer_norm: _LikeLayerNorm
"""``(x - mean) * rsqrt(variance + eps) * weight + bias``, with weights as in ``rms_norm``."""
leaky_relu: _LikeLeakyRelu
"""``x`` if ``x > 0``, else ``alpha * x``."""
log: _LikeAbs
"""The natural logarithm."""
log1p: _LikeAbs
"""``log(1 + x)``, accurate near 0."""
log_softmax: _LikeLogSoftmax
"""``log(softmax(x, axis))``. It is accurate near 0 too, where one element outweighs the rest."""
logsigmoid: _LikeAbs
"""``log(sigmoid(x))``."""
maximum: _LikeMaximum
"""The larger of the two, or NaN if either is."""
minimum: _LikeMaximum
"""The smaller of the two, or NaN if either is."""
mish: _LikeAbs
"""``x * tanh(softplus(x))``."""
power: _LikePower
"""``(scale * x + shift) ** exponent``."""
prelu: _LikePrelu
"""``x`` if ``x > 0``, else ``x * slope``, with a channel array as in ``scale_shift``."""
quantize: _LikeQuantize
"""``x / scale + zero_point`` as int8, uint8, float8_e4m3fn or float8_e5m2, saturated."""
quantize_dynamic: _LikeQuantizeDynamic
"""``(quantize(x, scale), scale)``, with the float32 scale at which each row fills the type."""
quick_gelu: _LikeAbs
"""``x * sigmoid(1.702 * x)``, the GELU of CLIP."""
reciprocal: _LikeAbs
"""``1 / x``."""
reduce_max: _LikeLogSoftmax
"""The maximum, or NaN if any element is. Elements that tie share its gradient equally."""
reduce_mean: _LikeLogSoftmax
"""The mean, likewise. That of no elements is NaN."""
reduce_min: _LikeLogSoftmax
"""The minimum, likewise."""
reduce_sum: _LikeLogSoftmax
"""The sum over one axis or a tuple of axes, which stay with length 1."""
reglu: _LikeGlu
"""``relu(gate) * up``."""
relu: _LikeAbs
"""Rectified linear unit: ``max(x, 0)``."""
relu2: _LikeAbs
"""Squared ReLU: ``relu(x) ** 2``."""
relu6: _LikeAbs
"""``min(max(x, 0), 6)``."""
rms_norm: _LikeRmsNorm
"""``x * rsqrt(reduce_mean(x * x, axis) + eps) * weight``."""
rope: _LikeRope
"""``x * cos + rotate(x) * sin``: the rotary embedding, along the last axis."""
round: _LikeAbs
"""The nearest integer, and the even one for a tie."""
rsqrt: _LikeAbs
"""``1 / sqrt(x)``."""
scale_shift: _LikeScaleShift
"""``fma(x, weights, bias)`` with channel arrays, of which one may be absent."""
selu: _LikeSelu
"""Scaled ELU, for self-normalising networks: ``gamma * elu(x, alpha)``."""
shrink: _LikeShrink
"""``x + bias`` if ``x < -lambd``, ``x - bias`` if ``x > lambd``, else 0."""
sigmoid: _LikeAbs
"""The logistic function: ``1 / (1 + exp(-x))``."""
sign: _LikeAbs
"""-1, 0 or 1, and NaN for NaN."""
silu: _LikeAbs
"""Sigmoid linear unit: ``x * sigmoid(x)``."""
silu_and_mul: _LikeAbs
"""``swiglu`` of the two halves of the last axis, the gate first."""
sin: _LikeAbs
"""The sine."""
sinh: _LikeAbs
"""The hyperbolic sine."""
snake: _LikeSnake
"""``x + sin(alpha * x) ** 2 / (beta + 1e-9)``, with channel arrays."""
softmax: _LikeLogSoftmax
"""``exp(x) / reduce_sum(exp(x), axis)``, without overflow. An ``x`` of ``-inf`` gives 0."""
softplus: _LikeSoftplus
"""``log1p(exp(beta * x)) / beta``, exact for large ``x`` without a threshold."""
softsign: _LikeAbs
"""``x / (1 + |x|)``."""
sqrt: _LikeAbs
"""The square root."""
squareplus: _LikeSquareplus
"""``(x + sqrt(x*x + b)) / 2``, accurate for any negative ``x``."""
stop_gradient: _LikeAbs
"""``x``, with the derivative 0."""
swiglu: _LikeGlu
"""``silu(gate) * up``. The two may be halves of one projection, and are not copied."""
swish: _LikeCelu
"""``x * sigmoid(alpha * x)``."""
tan: _LikeAbs
"""The tangent."""
tanh: _LikeAbs
"""The hyperbolic tangent."""
tanhshrink: _LikeAbs
"""``x - tanh(x)``, accurate near 0."""
thresholded_relu: _LikeCelu
"""``x`` if ``x > alpha``, else 0."""
where: _LikeWhere
"""``a`` where ``condition`` holds, else ``b``. The other one adds exactly 0 to a gradient."""
xielu: _LikeXielu
"""``beta*x`` plus ``alpha_p*x*x`` if ``x > 0``, else ``alpha_n * (expm1(min(x, eps)) - x)``."""
