# Written by tools/stubs.py.
# mypy: disable-error-code="override"
from collections.abc import Sequence
from typing import Any, Literal, SupportsFloat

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

class _LikeAbs(Op):
    def __call__(
        self,
        x: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeCast(Op):
    def __call__(
        self,
        x: object,
        dtype: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        dtype: object,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        dtype: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        dtype: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeCelu(Op):
    def __call__(
        self,
        x: object,
        alpha: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 1.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        alpha: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        alpha: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeClampedSwiglu(Op):
    def __call__(
        self,
        gate: object,
        up: object,
        limit: SupportsFloat = 7.0,
        alpha: SupportsFloat = 1.702,
        shift: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object,
        limit: SupportsFloat = 7.0,
        alpha: SupportsFloat = 1.702,
        shift: SupportsFloat = 1.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        gate: object,
        up: object,
        limit: SupportsFloat = 7.0,
        alpha: SupportsFloat = 1.702,
        shift: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        gate: object,
        up: object,
        limit: SupportsFloat = 7.0,
        alpha: SupportsFloat = 1.702,
        shift: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeClip(Op):
    def __call__(
        self,
        x: object,
        min: SupportsFloat = ...,
        max: SupportsFloat = ...,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        min: SupportsFloat = ...,
        max: SupportsFloat = ...,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        min: SupportsFloat = ...,
        max: SupportsFloat = ...,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        min: SupportsFloat = ...,
        max: SupportsFloat = ...,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeClippedRelu(Op):
    def __call__(
        self,
        x: object,
        ceiling: SupportsFloat = 6.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        ceiling: SupportsFloat = 6.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        ceiling: SupportsFloat = 6.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        ceiling: SupportsFloat = 6.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeDequantize(Op):
    def __call__(
        self,
        q: object,
        scale: object,
        zero_point: object = 0,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        q: object,
        scale: object,
        zero_point: object = 0,
        axis: int = 1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        q: object,
        scale: object,
        zero_point: object = 0,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        q: object,
        scale: object,
        zero_point: object = 0,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeExp(Op):
    def __call__(
        self,
        x: object,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeFma(Op):
    def __call__(
        self,
        a: object,
        b: object,
        c: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        a: object,
        b: object,
        c: object,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        a: object,
        b: object,
        c: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        a: object,
        b: object,
        c: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeGeglu(Op):
    def __call__(
        self,
        gate: object,
        up: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        gate: object,
        up: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        gate: object,
        up: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeGelu(Op):
    def __call__(
        self,
        x: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        approximate: Literal["none", "tanh"] = "none",
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeGlu(Op):
    def __call__(
        self,
        gate: object,
        up: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        gate: object,
        up: object,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        gate: object,
        up: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        gate: object,
        up: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeHardsigmoid(Op):
    def __call__(
        self,
        x: object,
        alpha: SupportsFloat = 0.2,
        beta: SupportsFloat = 0.5,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 0.2,
        beta: SupportsFloat = 0.5,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        alpha: SupportsFloat = 0.2,
        beta: SupportsFloat = 0.5,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        alpha: SupportsFloat = 0.2,
        beta: SupportsFloat = 0.5,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeLayerNorm(Op):
    def __call__(
        self,
        x: object,
        weight: object = None,
        bias: object = None,
        eps: SupportsFloat = 1e-05,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        weight: object = None,
        bias: object = None,
        eps: SupportsFloat = 1e-05,
        axis: int | Sequence[int] | None = -1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        weight: object = None,
        bias: object = None,
        eps: SupportsFloat = 1e-05,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        weight: object = None,
        bias: object = None,
        eps: SupportsFloat = 1e-05,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeLeakyRelu(Op):
    def __call__(
        self,
        x: object,
        alpha: SupportsFloat = 0.01,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 0.01,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        alpha: SupportsFloat = 0.01,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        alpha: SupportsFloat = 0.01,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeLogSoftmax(Op):
    def __call__(
        self,
        x: object,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        axis: int | Sequence[int] | None = -1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeMaximum(Op):
    def __call__(
        self,
        a: object,
        b: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        a: object,
        b: object,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        a: object,
        b: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        a: object,
        b: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikePower(Op):
    def __call__(
        self,
        x: object,
        exponent: SupportsFloat = 1.0,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        exponent: SupportsFloat = 1.0,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        exponent: SupportsFloat = 1.0,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        exponent: SupportsFloat = 1.0,
        scale: SupportsFloat = 1.0,
        shift: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikePrelu(Op):
    def __call__(
        self,
        x: object,
        slope: object,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        slope: object,
        axis: int = 1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        slope: object,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        slope: object,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeQuantize(Op):
    def __call__(
        self,
        x: object,
        scale: object,
        zero_point: object = 0,
        dtype: object = "int8",
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        scale: object,
        zero_point: object = 0,
        dtype: object = "int8",
        axis: int = 1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        scale: object,
        zero_point: object = 0,
        dtype: object = "int8",
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        scale: object,
        zero_point: object = 0,
        dtype: object = "int8",
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeQuantizeDynamic(Op):
    def __call__(
        self,
        x: object,
        dtype: object = "float8_e4m3fn",
        axis: int | Sequence[int] | None = -1,
        floor: SupportsFloat = 1e-10,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        dtype: object = "float8_e4m3fn",
        axis: int | Sequence[int] | None = -1,
        floor: SupportsFloat = 1e-10,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        dtype: object = "float8_e4m3fn",
        axis: int | Sequence[int] | None = -1,
        floor: SupportsFloat = 1e-10,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        dtype: object = "float8_e4m3fn",
        axis: int | Sequence[int] | None = -1,
        floor: SupportsFloat = 1e-10,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeRmsNorm(Op):
    def __call__(
        self,
        x: object,
        weight: object = None,
        eps: SupportsFloat = 1e-06,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        weight: object = None,
        eps: SupportsFloat = 1e-06,
        axis: int | Sequence[int] | None = -1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        weight: object = None,
        eps: SupportsFloat = 1e-06,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        weight: object = None,
        eps: SupportsFloat = 1e-06,
        axis: int | Sequence[int] | None = -1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeRope(Op):
    def __call__(
        self,
        x: object,
        cos: object,
        sin: object,
        interleaved: bool = False,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        cos: object,
        sin: object,
        interleaved: bool = False,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        cos: object,
        sin: object,
        interleaved: bool = False,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        cos: object,
        sin: object,
        interleaved: bool = False,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeScaleShift(Op):
    def __call__(
        self,
        x: object,
        weights: object = None,
        bias: object = None,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        weights: object = None,
        bias: object = None,
        axis: int = 1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        weights: object = None,
        bias: object = None,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        weights: object = None,
        bias: object = None,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeSelu(Op):
    def __call__(
        self,
        x: object,
        alpha: SupportsFloat = 1.6732632423543772,
        gamma: SupportsFloat = 1.0507009873554805,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: SupportsFloat = 1.6732632423543772,
        gamma: SupportsFloat = 1.0507009873554805,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        alpha: SupportsFloat = 1.6732632423543772,
        gamma: SupportsFloat = 1.0507009873554805,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        alpha: SupportsFloat = 1.6732632423543772,
        gamma: SupportsFloat = 1.0507009873554805,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeShrink(Op):
    def __call__(
        self,
        x: object,
        lambd: SupportsFloat = 0.5,
        bias: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        lambd: SupportsFloat = 0.5,
        bias: SupportsFloat = 0.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        lambd: SupportsFloat = 0.5,
        bias: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        lambd: SupportsFloat = 0.5,
        bias: SupportsFloat = 0.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeSnake(Op):
    def __call__(
        self,
        x: object,
        alpha: object,
        beta: object = None,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha: object,
        beta: object = None,
        axis: int = 1,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        alpha: object,
        beta: object = None,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        alpha: object,
        beta: object = None,
        axis: int = 1,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeSoftplus(Op):
    def __call__(
        self,
        x: object,
        beta: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        beta: SupportsFloat = 1.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        beta: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        beta: SupportsFloat = 1.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeSquareplus(Op):
    def __call__(
        self,
        x: object,
        b: SupportsFloat = 4.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        b: SupportsFloat = 4.0,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        b: SupportsFloat = 4.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        b: SupportsFloat = 4.0,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeWhere(Op):
    def __call__(
        self,
        condition: object,
        a: object,
        b: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        condition: object,
        a: object,
        b: object,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        condition: object,
        a: object,
        b: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        condition: object,
        a: object,
        b: object,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

class _LikeXielu(Op):
    def __call__(
        self,
        x: object,
        alpha_p: object,
        alpha_n: object,
        beta: SupportsFloat = 0.5,
        eps: SupportsFloat = -1e-06,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def backward(
        self,
        dy: object,
        /,
        x: object,
        alpha_p: object,
        alpha_n: object,
        beta: SupportsFloat = 0.5,
        eps: SupportsFloat = -1e-06,
        *,
        wrt: str | tuple[str, ...] | None = None,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Any: ...
    def bind(
        self,
        x: object,
        alpha_p: object,
        alpha_n: object,
        beta: SupportsFloat = 0.5,
        eps: SupportsFloat = -1e-06,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Plan: ...
    def explain(
        self,
        x: object,
        alpha_p: object,
        alpha_n: object,
        beta: SupportsFloat = 0.5,
        eps: SupportsFloat = -1e-06,
        *,
        out: object = None,
        stream: StreamLike | None = None,
        backend: str | None = None,
    ) -> Explanation: ...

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
