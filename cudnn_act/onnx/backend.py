"""``Backend``: ONNX's own interface to the fused kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from cudnn_act.errors import BackendUnavailableError, shown
from cudnn_act.onnx import devices, grouping
from cudnn_act.onnx.assignments import BOOL, Tensor
from cudnn_act.onnx.lowering import Lowering
from cudnn_act.onnx.recycling import Recycler


class Backend(base.Backend):
    """Runs graphs of elementwise ops on ``"CPU"``, ``"CUDA"`` or ``"CUDA:n"``.

    Each connected group of nodes with one output is a single kernel. Keyword arguments meant for
    other backends or for ONNX's test runner are ignored.
    """

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Check the model, plan its kernels and upload its initializers.

        An op, dtype or opset that cannot run is a ``NotImplementedError``, and an invalid model a
        ``ValueError``.
        """
        return Prepared(model, devices.named(device))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether ``prepare`` would succeed."""
        try:
            Lowering(model)
        except (NotImplementedError, ValueError):
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether that device works here."""
        try:
            devices.named(device)
        except (BackendUnavailableError, ValueError):
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at ``opset_version`` or else at the latest opset."""
        arrays = _by_name(inputs, [name for name in node.input if name])
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], "node", declared, results)
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)


class Prepared(base.BackendRep):
    """A model that is ready to run, from any number of threads."""

    def __init__(self, model: onnx.ModelProto, device: devices.OnCpu) -> None:
        graph = Lowering(model)
        self._device = device
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._shapes = {value.name: _declared_shape(value) for value in model.graph.input}
        self._required = [name for name in graph.inputs if name not in graph.defaults]
        self._result = base.namedtupledict("Outputs", [v.name for v in model.graph.output])
        self._kernels = grouping.kernels(graph.assignments, set(graph.outputs), graph.stored)
        outputs = set(graph.outputs)
        self._recyclers = {k: Recycler(k) for k in self._kernels if k.output in outputs}
        self._likes = {d: device.keep(np.zeros((), d)) for d in {k.dtype for k in self._kernels}}
        self._last_reader = {tensor: k for k in self._kernels for tensor in k.inputs}
        self._constants = {graph.inputs[n]: device.keep(a) for n, a in graph.defaults.items()}
        for tensor in self._last_reader:
            if tensor.data is not None:
                number = grouping.is_number(tensor)
                self._constants[tensor] = float(tensor.data) if number else device.keep(tensor.data)
        for tensor in graph.outputs:
            self._last_reader.pop(tensor, None)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for inputs in a list or a dict.

        On a GPU, they are CuPy arrays if any input is one, and NumPy arrays otherwise.
        """
        given = _by_name(inputs, self._required)
        values: dict[Tensor, Any] = dict(self._constants)
        for name, array in given.items():
            placed = self._admit(name, array)  # first, since it refuses an unknown name
            values[self._inputs[name]] = placed
        for kernel in self._kernels:
            arguments = [values[tensor] for tensor in kernel.inputs]
            run = self._recyclers.get(kernel, kernel)
            values[kernel.output] = run(self._likes[kernel.dtype], arguments)
            for tensor in kernel.inputs:
                if self._last_reader.get(tensor) is kernel:
                    del values[tensor]
        stay = any(map(self._device.holds, given.values()))
        results = []
        for tensor in self._outputs:
            array = values[tensor] if stay else self._device.fetch(values[tensor])
            results.append(array.astype(BOOL) if tensor.dtype == BOOL else array)
        return self._result(*results)

    def _admit(self, name: str, array: Any) -> Any:
        if name not in self._inputs:
            raise ValueError(f"the model has no input {shown(name)}, only {list(self._inputs)}")
        if not (self._device.holds(array) or isinstance(array, np.ndarray)):
            raise TypeError(f"input {name!r} must be {self._device.arrays}, got {type(array)}")
        dtype, shape = self._inputs[name].dtype, self._shapes[name]
        if array.dtype != dtype:
            raise TypeError(
                f"input {name!r} has dtype {array.dtype}; pass it as .astype({dtype.name!r})"
            )
        if shape is not None and not _fits(array.shape, shape):
            raise ValueError(f"input {name!r} has shape {array.shape}, but must have {shape}")
        return array if self._device.holds(array) else self._device.send(array)


def _by_name(inputs: Any, names: list[str]) -> dict[str, Any]:
    if isinstance(inputs, Mapping):
        if missing := [name for name in names if name not in inputs]:
            raise ValueError(f"inputs {missing} are missing; pass all of {names}")
        pairs = list(inputs.items())
    else:
        arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(arrays) != len(names):
            raise ValueError(f"got {len(arrays)} inputs; pass one for each of {names}")
        pairs = list(zip(names, arrays, strict=True))
    for name, array in pairs:
        if not hasattr(array, "dtype"):
            raise TypeError(f"input {name!r} must be an array, got {type(array).__name__}")
    return {name: np.asarray(a) if isinstance(a, np.generic) else a for name, a in pairs}


def _declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """A name stands for any size. So does -1, which some exporters write."""
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )


def _fits(shape: tuple[int, ...], declared: tuple[int | str, ...]) -> bool:
    return len(shape) == len(declared) and all(
        size == wanted or isinstance(wanted, str)
        for size, wanted in zip(shape, declared, strict=True)
    )
