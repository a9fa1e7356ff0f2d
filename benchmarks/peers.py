"""Each activation as other libraries compute it, by the names of testkit/oracle.py.

Every maker takes the input and a preallocated output, and returns a function that runs the op and
gives the result. It returns None where the library has no such op.
"""

import numpy as np

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805

#: The ONNX op and its attributes.
ONNX_OPS = {
    "identity": ("Identity", {}),
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {}),
    "thresholded_relu": ("ThresholdedRelu", {}),
    "shrink": ("Shrink", {}),
    "hardsigmoid": ("HardSigmoid", {}),
    "hardswish": ("HardSwish", {}),
    "elu": ("Elu", {}),
    "celu": ("Celu", {}),
    "selu": ("Selu", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "softplus": ("Softplus", {}),
    "softsign": ("Softsign", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "mish": ("Mish", {}),
}
_BOUNDS = {"clipped_relu": (0, 6), "relu6": (0, 6), "clip": (-np.inf, np.inf)}


def torch_function(name):
    """`f(x, out=...)`, by the ATen kernel that torch.nn.functional runs, or None."""
    import torch

    nn = torch._C._nn
    return {
        "identity": lambda x, **o: o["out"].copy_(x) if o else x.clone(),
        "relu": lambda x, **o: torch.clamp_min(x, 0, **o),
        "clipped_relu": lambda x, **o: nn.hardtanh(x, 0, 6, **o),
        "relu6": lambda x, **o: nn.hardtanh(x, 0, 6, **o),
        "clip": lambda x, **o: torch.clamp(x, -np.inf, np.inf, **o),
        "leaky_relu": nn.leaky_relu,
        "thresholded_relu": lambda x, **o: torch.threshold(x, 1, 0, **o),
        "shrink": torch.hardshrink,
        "hardsigmoid": nn.hardsigmoid,  # its slope is 1/6
        "hardswish": nn.hardswish,
        "elu": nn.elu,
        "celu": lambda x, **o: nn.elu(x, 1, 1, 1, **o),
        "selu": lambda x, **o: nn.elu(x, SELU_ALPHA, SELU_GAMMA, 1, **o),
        "sigmoid": torch.sigmoid,
        "tanh": torch.tanh,
        "softplus": nn.softplus,
        "logsigmoid": nn.log_sigmoid,
        "softsign": lambda x, **o: torch.div(x, x.abs() + 1, **o),
        "silu": nn.silu,
        "swish": nn.silu,
        "gelu": nn.gelu,
        "gelu_tanh": lambda x, **o: nn.gelu(x, approximate="tanh", **o),
        "mish": nn.mish,
    }.get(name)


def onnx_model(name, shape):
    from onnx import TensorProto, helper, numpy_helper

    constants = []
    if name in ONNX_OPS:
        op, attributes = ONNX_OPS[name]
        nodes = [helper.make_node(op, ["x"], ["y"], **attributes)]
    elif name in _BOUNDS:
        constants = list(map(numpy_helper.from_array, np.float32(_BOUNDS[name]), ("low", "high")))
        nodes = [helper.make_node("Clip", ["x", "low", "high"], ["y"])]
    elif name in ("silu", "swish"):  # as exporters write it; onnxruntime fuses the two
        nodes = [
            helper.make_node("Sigmoid", ["x"], ["s"]),
            helper.make_node("Mul", ["x", "s"], ["y"]),
        ]
    else:
        return None
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in "xy")
    graph = helper.make_graph(nodes, name, [x], [y], constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])


def _session(model, threads):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spare the next peer
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def onnx_node(op, arrays, threads):
    """onnxruntime on one node, whose inputs after the first are weights. It allocates a result."""
    from onnx import TensorProto, helper, numpy_helper

    names = [f"x{n}" for n in range(len(arrays))]
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, arrays[0].shape) for n in ("x0", "y")
    )
    weights = list(map(numpy_helper.from_array, arrays[1:], names[1:]))
    graph = helper.make_graph([helper.make_node(op, names, ["y"])], op, [x], [y], weights)
    model = helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])
    session = _session(model, threads)
    return lambda: session.run(None, {"x0": arrays[0]})


def onnxruntime(name, x, out, threads=1):
    if (model := onnx_model(name, x.shape)) is None:
        return None
    session = _session(model, threads)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, x.shape, out.ctypes.data)
    return lambda: session.run_with_iobinding(binding) or out


def openvino(name, x, out, threads=1):
    """In float32, which is not its default on a processor that has bfloat16."""
    import openvino as ov

    if (model := onnx_model(name, x.shape)) is None:
        return None
    core = ov.Core()
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", options)
    request = compiled.create_infer_request()
    request.set_input_tensor(ov.Tensor(x, shared_memory=True))
    request.set_output_tensor(ov.Tensor(out, shared_memory=True))
    return lambda: (request.infer(share_outputs=True), out)[1]


def xla(name, x, out, threads=1):
    """Each result takes the memory of the one before. XLA always uses all the cores it may."""
    import jax

    nn, jnp = jax.nn, jax.numpy
    function = {
        "identity": jnp.copy,
        "clipped_relu": nn.relu6,
        "clip": lambda x: jnp.clip(x, -np.inf, np.inf),
        "thresholded_relu": lambda x: jnp.where(x > 1, x, 0),
        "shrink": lambda x: jnp.where(abs(x) > 0.5, x, 0),
        "hardsigmoid": nn.hard_sigmoid,
        "hardswish": nn.hard_swish,
        "logsigmoid": nn.log_sigmoid,
        "softsign": nn.soft_sign,
        "gelu": lambda x: nn.gelu(x, approximate=False),
        "gelu_tanh": nn.gelu,
    }.get(name) or getattr(nn, name)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    source, results = jnp.asarray(x), [jnp.zeros_like(x)]
    compiled = jax.jit(lambda x, old: function(x), donate_argnums=1, keep_unused=True)

    def run():
        results[0] = compiled(source, results[0]).block_until_ready()
        return results[0]

    return run


def numpy(name, x, out, threads=1):
    """Only what one ufunc does; a chain of them is slower than every other peer."""
    if name in _BOUNDS:
        return lambda: np.clip(x, *_BOUNDS[name], out=out)
    return {
        "identity": lambda: np.positive(x, out=out),
        "relu": lambda: np.maximum(x, 0, out=out),
        "tanh": lambda: np.tanh(x, out=out),
    }.get(name)


def torch_eager(name, x, out, threads=1):
    import torch

    torch.set_num_threads(threads)
    function, source, target = torch_function(name), as_tensor(x), as_tensor(out)
    return function and (lambda: (function(source, out=target), out)[1])


def as_tensor(array):
    import torch

    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
