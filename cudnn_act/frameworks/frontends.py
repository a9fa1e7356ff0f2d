"""Where the frameworks are hooked in. None is imported before its arrays turn up."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from cudnn_act.arrays.untraced import traced_as
from cudnn_act.calls.operation import FRONTENDS
from cudnn_act.op import Op

#: Each of these modules follows the protocol ``Frontend``.
_MODULES = {
    "torch": "cudnn_act.torch.frontend",
    "jax": "cudnn_act.frameworks.jax.frontend",
    "dask": "cudnn_act.frameworks.dask",
}
_load: Any = functools.cache(importlib.import_module)
FRONTENDS.update({name: functools.partial(_load, module) for name, module in _MODULES.items()})


@traced_as(Op.__call__)
def _call_for_torchs_compiler(self: Op, /, *args: object, **kwargs: object) -> object:
    from cudnn_act.torch import dynamo

    return dynamo.TracedOp(dynamo.key_of(self))(*args, **kwargs)


@traced_as(Op.derivative)
def _derivative_for_torchs_compiler(self: Op, wrt: str | None = None) -> object:
    from cudnn_act.torch import dynamo

    return dynamo.TracedOp(dynamo.key_of(self)).derivative(wrt)
