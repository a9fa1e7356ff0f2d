"""Formulas from language models, each written once for any library that has the few names used.

`lib` is `cudnn_act`, or `Plain(np)` or `Plain(torch)`, which share no code with it.
"""

import functools
import inspect

import ml_dtypes
import numpy as np

import cudnn_act as ca
from testkit.helpers import normal


class Plain:
    """The ops as textbooks have them, on NumPy, torch or JAX arrays. A cast changes nothing."""

    def __init__(self, xp):
        self.xp = xp

    def __getattr__(self, name):
        return getattr(self.xp, name)

    def cast(self, x, dtype):
        return x

    def reduce_sum(self, x, axis=-1):
        return self.xp.sum(x, axis, keepdims=True)

    def reduce_mean(self, x, axis=-1):
        return self.xp.mean(x, axis, keepdims=True)

    def reduce_max(self, x, axis=-1):
        return self.xp.amax(x, axis, keepdims=True)

    def reduce_min(self, x, axis=-1):
        return self.xp.amin(x, axis, keepdims=True)

    def rsqrt(self, x):
        return x**-0.5

    def silu(self, x):
        return x / (1 + self.xp.exp(-x))

    def silu_and_mul(self, x):
        return self.silu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]

    def log_softmax(self, x, axis=-1):
        shifted = x - self.reduce_max(x, axis)
        return shifted - self.xp.log(self.reduce_sum(self.xp.exp(shifted), axis))

    def softmax(self, x, axis=-1):
        weights = self.xp.exp(x - self.reduce_max(x, axis))
        return weights / self.reduce_sum(weights, axis)

    def rms_norm(self, x, weight=1, eps=1e-6, axis=-1):
        return x * self.rsqrt(self.reduce_mean(x * x, axis) + eps) * weight

    def layer_norm(self, x, weight=1, bias=0, eps=1e-5, axis=-1):
        return self.rms_norm(x - self.reduce_mean(x, axis), weight, eps, axis) + bias

    def rope(self, x, cos, sin, interleaved=False):
        half = x.shape[-1] // 2
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
        turned = self.xp.stack([-b, a], -1 if interleaved else -2)
        return x * cos + turned.reshape(x.shape) * sin


@functools.cache
def fused(formula):
    """The op for a function whose first parameter is `lib`."""
    bound = functools.partial(formula, ca)
    bound.__name__, bound.__signature__ = formula.__name__, inspect.signature(bound)
    return ca.fuse(bound)


def _normalised(lib, x):
    return x * lib.rsqrt(lib.reduce_mean(x * x) + 1e-6)


def llama(lib, x, w, dtype):
    return w * lib.cast(_normalised(lib, x), dtype)


def olmo(lib, x, w):
    return w * _normalised(lib, x)


def gemma(lib, x, w):
    return _normalised(lib, x) * (1 + w)


def mamba(lib, x, w, gate, dtype):
    return w * lib.cast(_normalised(lib, x * lib.silu(gate)), dtype)


def qwen_gated(lib, x, w, gate, dtype):
    return (w * lib.cast(_normalised(lib, x), dtype)) * lib.silu(gate)


def add_norm(lib, x, residual, w):
    total = x + residual
    return _normalised(lib, total) * w, total


def adaln(lib, x, scale, shift):
    return lib.layer_norm(x) * (1 + scale) + shift


def norm_and_rope(lib, x, w, cos, sin, interleaved=False):
    return lib.rope(lib.rms_norm(x, w), cos, sin, interleaved)


def batch_norm(lib, x, w):
    centred = x - lib.reduce_mean(x, (0, 2))
    variance = lib.reduce_mean(centred * centred, (0, 2))
    return centred * lib.rsqrt(variance + 1e-5) * w, variance


def uneven(lib, x, y, w):
    """Its arrays do not broadcast to one shape, and it reads `w` in two shapes."""
    return x * w + lib.reduce_sum(y), lib.reduce_max(w * w), lib.reduce_sum(x, 0)


def gated_after_a_norm(lib, x, w):
    return lib.silu_and_mul(lib.rms_norm(x, w))


def softmax_of_gated(lib, x):
    return lib.softmax(lib.silu_and_mul(x))


def softmax_over_channels(lib, x):
    return lib.log_softmax(x, 1) + lib.softmax(x, 1)


def tempered(lib, x, temperature):
    return lib.softmax(x * temperature)


def group_norm(lib, x, w):
    return lib.layer_norm(x, axis=(1, 2)) * w


@ca.fuse
def swiglu_fp8(gate, up):
    return ca.quantize_dynamic(ca.swiglu(gate, up))


#: Formulas for the frameworks' tests, each with the shapes of its arrays. Four devices divide them.
CASES = {
    add_norm: [(4, 3, 8), (4, 3, 8), (8,)],
    adaln: [(4, 3, 8), (4, 1, 8), (4, 1, 8)],
    norm_and_rope: [(4, 3, 8), (8,), (3, 8), (3, 8)],
    batch_norm: [(4, 3, 8), (3, 1)],
    uneven: [(4, 3, 8), (4, 3, 5), (8,)],
    gated_after_a_norm: [(4, 3, 8), (8,)],
    softmax_of_gated: [(4, 3, 8)],
    tempered: [(4, 3, 8), (3, 1)],
    softmax_over_channels: [(4, 3, 8)],
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def ulps(got, want, scale=None):
    """Errors in units of the last place of `want`, or of `scale` where that is larger."""
    info, size = (
        ml_dtypes.finfo(got.dtype),
        abs(want) if scale is None else np.fmax(abs(want), scale),
    )
    unit = 2.0 ** (np.floor(np.log2(np.fmax(size, info.smallest_normal))) - info.nmant)
    return abs(got.astype(want.dtype) - want) / unit


def exact_log_softmax(x):
    """The largest term is left out of the sum, so that a result near 0 keeps its digits."""
    shifted = x - x.max(-1, keepdims=True)
    rest = np.exp(np.sort(shifted)[..., :-1]).sum(-1, keepdims=True)
    return shifted - np.log1p(rest)


#: The ops that declare an error bound.
BOUNDED = ("softmax", "log_softmax", "rms_norm", "layer_norm", "rope")


def reference(name, x, wide=np.longdouble):
    """The arguments after x, the exact value, and the size that errors are relative to."""
    lib, exact, w = Plain(np), x.astype(wide), 1 + normal(x.shape[-1], x.dtype, 1) / 8
    if name == "rope":
        cos, sin = (f(normal(x.shape[-1], "f8", 2)).astype(x.dtype) for f in (np.cos, np.sin))
        turned = lib.rope(exact, 0, sin.astype(wide))
        return (cos, sin), exact * cos.astype(wide) + turned, abs(turned)
    if name.endswith("softmax"):
        return (), (lib.softmax if name == "softmax" else exact_log_softmax)(exact), None
    want = getattr(lib, name)(exact, w.astype(wide))
    return (w,), want, abs(w.astype(wide)) if name == "layer_norm" else None


def by_torch(name, *arrays):
    import torch

    x, *rest = map(torch.from_numpy, arrays)
    if name == "rope":
        return Plain(torch).rope(x, *rest).numpy()
    options = {"eps": 1e-6} if name == "rms_norm" else {}
    function = getattr(torch.nn.functional, name)
    return function(x, x.shape[-1:] if rest else -1, *rest, **options).numpy()
