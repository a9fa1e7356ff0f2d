"""The shapes and fused functions that the CPU and GPU benchmarks share."""

import cudnn_act as ca

COMMON = ("relu", "sigmoid", "tanh", "elu", "celu", "selu", "hardsigmoid", "thresholded_relu")
COMMON += ("silu", "gelu", "mish", "softplus")
#: The activations that torch has a kernel for, by the names of testkit/oracle.py.
WITH_PEERS = (*COMMON, "identity", "clipped_relu", "relu6", "clip", "leaky_relu", "shrink")
WITH_PEERS += ("hardswish", "logsigmoid", "softsign", "swish", "gelu_tanh")

#: Channels, height and width in ResNet-50: its input, its stem and its four stages.
RESNET50 = [
    (3, 224, 224),
    (64, 112, 112),
    (256, 56, 56),
    (512, 28, 28),
    (1024, 14, 14),
    (2048, 7, 7),
]
SWIGLU_WIDTHS = (11008, 3420)
#: The lengths of rows that models usually have: a head, a small model and a large one.
ROW_WIDTHS = (80, 768, 4096)


@ca.fuse
def block(x, w, b, skip):
    return ca.silu(ca.scale_shift(x, w, b, axis=1)) + skip


def torch_block(x, w, b, skip):
    import torch

    return torch.nn.functional.silu(x * w[:, None, None] + b[:, None, None]) + skip


def torch_swiglu(gate, up):
    import torch

    return torch.nn.functional.silu(gate) * up


def torch_clamped_swiglu(gate, up):
    gate, up = gate.clamp(max=7.0), up.clamp(-7.0, 7.0)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def torch_snake(x, alpha):
    alpha = alpha[:, None]
    return x + 1 / (alpha + 1e-9) * (alpha * x).sin() ** 2


@ca.fuse
def swiglu_fp8(gate, up):
    return ca.quantize(ca.swiglu(gate, up), 0.05, dtype="float8_e4m3fn")


def torch_swiglu_fp8(gate, up):
    import torch

    return (torch_swiglu(gate, up) / 0.05).clamp(-448, 448).to(torch.float8_e4m3fn)


@ca.fuse
def swiglu_dynamic(gate, up):
    return ca.quantize_dynamic(ca.swiglu(gate, up))


def torch_swiglu_dynamic(gate, up):
    import torch

    y = torch_swiglu(gate.float(), up.float())
    scale = y.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (y / scale).to(torch.float8_e4m3fn), scale


def torch_softmax(x):
    return x.softmax(-1)


def torch_rms_norm(x, weight):
    import torch

    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def torch_layer_norm(x, weight, bias):
    import torch

    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight, bias)


@ca.fuse
def norm_rope(x, w, cos, sin):
    return ca.rope(ca.rms_norm(x, w), cos, sin)


def torch_norm_rope(x, w, cos, sin):
    import torch

    first, second = (y := torch_rms_norm(x, w)).chunk(2, -1)
    return y * cos + torch.cat((-second, first), -1) * sin


def torch_activation(name):
    """The function whose backward kernel is the one that a model would run."""
    import torch

    from benchmarks.peers import torch_function

    return torch.relu if name == "relu" else torch_function(name)


def torch_gradient(name, x, dy):
    """A function that runs just the backward kernels of torch's activation."""
    import torch

    x = x.detach().requires_grad_()
    y = torch_activation(name)(x)
    if name == "softsign":  # several nodes
        return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]
    if name == "identity":
        return dy.clone
    return torch.no_grad()(lambda: y.grad_fn(dy))


def ours(name):
    """An op and its parameters, to compute what torch computes under this name."""
    if name == "gelu_tanh":
        return ca.gelu, ("tanh",)
    return getattr(ca, name), (1 / 6,) * (name == "hardsigmoid")
