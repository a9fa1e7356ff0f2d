"""The operators that programs saved by version 0.1.0 name. Their schemas must never change.

Each is only a call of its op. They stand for twins, so like those they never run through cuDNN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from cudnn_act import ops
from cudnn_act.arrays.untraced import untraced
from cudnn_act.op import Op, operation_of
from cudnn_act.torch import kinks
from cudnn_act.torch.operators import LIBRARY
from cudnn_act.torch.tensors import backend_for

_SCHEMAS: dict[Op, str] = {
    **dict.fromkeys((ops.hardswish, ops.logsigmoid, ops.mish, ops.relu, ops.sigmoid), "Tensor x"),
    **dict.fromkeys((ops.silu, ops.softsign, ops.tanh), "Tensor x"),
    **dict.fromkeys(
        (ops.celu, ops.elu, ops.leaky_relu, ops.thresholded_relu), "Tensor x, float alpha"
    ),
    kinks.clip_with_flat_ends: "Tensor x, float low, float high",
    kinks.softplus: "Tensor x, float beta, float threshold",
    ops.gelu: "Tensor x, str approximate",
    ops.glu: "Tensor gate, Tensor up",
    ops.hardsigmoid: "Tensor x, float alpha, float beta",
    ops.prelu: "Tensor x, Tensor slope, int axis",
    ops.scale_shift: "Tensor x, Tensor weights, Tensor? bias, int axis",
    ops.selu: "Tensor x, float alpha, float gamma",
    ops.shrink: "Tensor x, float lambd, float bias",
}


def _define(schema: str, function: Callable[..., object]) -> None:
    name = LIBRARY.define(schema)
    # With the second key, `torch.func` sees the call itself and not an operator.
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        LIBRARY.impl(name, function, key)


def _define_both(op: Op, parameters: str) -> None:
    operation = operation_of(op)

    @untraced
    def forward(x: Tensor, *rest: object) -> object:
        return operation.forward((x, *rest), backend=backend_for(x))

    @untraced
    def backward(dy: Tensor, wrt: Sequence[int], *values: object) -> list[Tensor]:
        names = tuple(operation.names[n] for n in wrt)
        return list(operation.backward(dy, values, names, backend=backend_for(dy)))

    name = operation.name.lstrip("_")
    _define(f"{name}({parameters}) -> Tensor", forward)
    _define(f"{name}_backward(Tensor dy, int[] wrt, {parameters}) -> Tensor[]", backward)


for _op, _parameters in _SCHEMAS.items():
    _define_both(_op, _parameters)
