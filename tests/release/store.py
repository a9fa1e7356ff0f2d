"""Write what users can store with this version: `python -m tests.release.store FOLDER`.

Run it once per release that stores anything new, with a torch that has TorchScript, and never
rewrite an older folder. Stored files name the functions and classes here, so those must stay.
"""

import io
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch

import cudnn_act as ca
import cudnn_act.torch as cat
from testkit.helpers import block
from tools import public_api

X = np.linspace(-3, 3, 16, dtype=np.float32).reshape(2, 4, 2)


def plain(x, k=2.0):
    return ca.mish(x) * k


def steep(x, k=2.0):
    return 3 * k


@ca.fuse(derivative=steep)
def ruled(x, k=2.0):
    return ca.round(x * k)


def gate(a, b):
    return ca.softsign(a) * b


@ca.fuse
def gated_norm(x, gate, eps=1e-6):
    h = x * ca.silu(gate)
    return h * ca.rsqrt(ca.reduce_mean(h * h, (-2, -1)) + eps)


class Holder(torch.nn.Module):
    """Has an op as an attribute."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


class Branches(torch.nn.ModuleList):
    def forward(self, x):
        return torch.cat([module(x * 1).flatten() for module in self])


def call(op):
    """`op` on X, and on as many more copies of it as it needs."""
    if op is ca.quantize_dynamic:
        return np.concatenate([each.astype(np.float32) for each in op(X)], -1)
    if op is ca.cast:
        return op(X, "float16")
    if op is ca.dequantize:
        return op(X.astype(np.int8), 0.5)
    if op is ca.cross_entropy:
        return op(X, X.argmin(-1))
    own = op.__signature__.parameters.values()
    arrays = [X > 0 if p.name == "condition" else X for p in own if p.default is p.empty]
    with np.errstate(all="ignore"):
        return op(*arrays, *[X] * (op is ca.scale_shift))


def run(model):
    """A model's result on X, and the gradient of its sum."""
    x = torch.from_numpy(X).requires_grad_()
    y = model(x)
    return y.detach().numpy(), torch.autograd.grad(y.sum(), x)[0].numpy()


def derived_ops():
    """Ops that were made from others, by a description. Each way of making one pickles apart."""
    unnamed_rule = ca.fuse(plain, derivative=steep)
    return {
        "first derivative": ca.gelu.derivative(),
        "second derivative": ca.tanh.derivative().derivative(),
        "derivative for up": ca.swiglu.derivative("up"),
        "mixed derivative": ca.swiglu.derivative("up").derivative("gate"),
        "derivative of a fused function": ca.fuse(plain).derivative("k"),
        "packed halves": ca.packed(ca.swiglu),
        "packed columns": ca.packed(ca.geglu, interleaved=True),
        "packed fused function": ca.packed(ca.fuse(gate)),
        "rule by decorator": ruled,
        "derivative by a decorator's rule": ruled.derivative(),
        "rule by call": unnamed_rule,
        "derivative by a call's rule": unnamed_rule.derivative(),
        "derivative by a rule for an op": ca.fuse(ca.celu, derivative=steep).derivative(),
        "fused function that reduces": gated_norm,
    }


def twins():
    classes = [each for each in vars(cat).values() if isinstance(each, type)]
    model = Branches([each() for each in classes if each is not cat.ScaleShift])
    model.extend([cat.ScaleShift(4), cat.ELU(0.5, inplace=True), cat.GELU("tanh"), cat.PReLU(4)])
    model.extend([cat.ReLU(inplace=True, saves="output"), cat.Softplus(2.0, saves="output")])
    model.extend([cat.Softmax(1), cat.Softmax(-1, saves="output"), cat.LogSoftmax(1)])
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def of_torch():
    """Each module of `torch.nn` that has a twin."""
    nn = torch.nn
    model = Branches([getattr(nn, name)() for name in cat.__all__ if hasattr(nn, name)])
    model.extend([nn.Softmax(1), nn.LogSoftmax(-1)])
    return model.extend([nn.ELU(0.5, inplace=True), nn.LeakyReLU(0.1, inplace=True)])


def of_transformers():
    from transformers.activations import ACT2FN

    return Branches([ACT2FN[name].float() for name in ACT2FN])


def without_paths(data, path):
    """Both kinds of archive note the source lines behind each node, and with them local folders."""
    with zipfile.ZipFile(data) as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.namelist():
            if not entry.endswith(".debug_pkl"):
                new.writestr(entry, old.read(entry), zipfile.ZIP_DEFLATED)


def store(folder):
    folder.mkdir()
    ops = [*(getattr(ca, name) for name in ca.ops.__all__), block, ca.fuse(plain)]
    (folder / "ops.pickle").write_bytes(pickle.dumps((ops, list(ca.ActivationMode))))
    (folder / "derived.pickle").write_bytes(pickle.dumps(derived := derived_ops()))
    np.savez_compressed(folder / "derived.npz", **{key: call(op) for key, op in derived.items()})

    y, dx = run(model := twins())
    np.savez_compressed(folder / "results.npz", y=y, dx=dx, **{op.__name__: call(op) for op in ops})
    torch.save(model, folder / "model.pt")
    program = torch.export.export(model, (torch.from_numpy(X),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, data := io.BytesIO())
    without_paths(data, folder / "model.pt2")
    torch.jit.save(torch.jit.trace(model, torch.from_numpy(X)), data := io.BytesIO())
    without_paths(data, folder / "traced.pt")

    # `script` and fx record a ScaleShift as one of this library's operators.
    affine = torch.nn.Sequential(next(m for m in model if type(m) is cat.ScaleShift), cat.SiLU())
    others = {
        "converted": cat.convert(of_torch()),
        "transformers": cat.convert(of_transformers()),
        "attributes": Branches(map(Holder, (ca.mish, ca.silu.derivative(), ruled, ca.rms_norm))),
        "graph": torch.fx.symbolic_trace(affine),
    }
    for name, other in others.items():
        torch.save(other, folder / f"{name}.pt")
    others["scripted"] = torch.jit.script(affine)
    torch.jit.save(others["scripted"], data := io.BytesIO())
    without_paths(data, folder / "scripted.pt")
    np.savez_compressed(
        folder / "models.npz", **{name: np.append(*run(other)) for name, other in others.items()}
    )

    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("cudnn_act::"))
    (folder / "schemas.txt").write_text("".join(sorted(f"{schema}\n" for schema in schemas)))
    (folder / "public_api.txt").write_text(public_api.render())


if __name__ == "__main__":
    from tests.release import store as by_name  # noqa: PLW0406  # so that pickles do not refer to __main__

    by_name.store(Path(sys.argv[1]))
