"""Every activation and gradient on given inputs: `python -m tests.platforms.results IN OUT`.

The inputs come from a file, because NumPy's own functions may differ between platforms.
"""

import pickle
import sys
from pathlib import Path

import cudnn_act as ca
from testkit import oracle
from testkit.helpers import normal, op_named


def inputs():
    """For each dtype, the oracle's sample and an array of ordinary numbers of the same shape."""
    samples = [oracle.sample(dtype) for dtype in oracle.FLOATS]
    return [(x, normal(x.shape, x.dtype)) for x in samples]


def results(x, other):
    for name in oracle.ACTIVATIONS:
        op, rest = op_named(name)
        yield name, op(x, *rest)
        yield f"the gradient of {name}", op.backward(other, x, *rest)
    for op in (ca.glu, ca.reglu, ca.swiglu, ca.geglu):
        yield repr(op), op(x, other)
        for n, each in enumerate(op.backward(other, x, other, wrt=("gate", "up"))):
            yield f"gradient {n} of {op!r}", each
    images, channels = other[: 4 * 7 * 45 * 51].reshape(4, 7, 45, 51), other[:7]
    for op, name in ((ca.prelu, "slope"), (ca.scale_shift, "weights")):
        yield repr(op), op(images, channels)
        for n, each in enumerate(op.backward(images, images, channels, wrt=("x", name))):
            yield f"gradient {n} of {op!r}", each
    rows = other[: 31 * 333].reshape(31, 333)
    for op in (ca.softmax, ca.layer_norm):
        yield repr(op), op(rows)
        yield f"the gradient of {op!r}", op.backward(rows, rows)


def by_name(pairs):
    return {f"{name} in {x.dtype}": y for x, other in pairs for name, y in results(x, other)}


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_bytes(pickle.dumps(by_name(pickle.loads(source.read_bytes()))))
