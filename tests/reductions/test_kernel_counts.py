"""The rules and the numbers of kernels in docs/reductions.md are those of the planner."""

import re

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import ROOT, backward_recipe

BACKENDS = ("cpu", "cuda", "opencl")
NORM_AND_ROPE = ca.fuse(lambda x, w: ca.rope(ca.rms_norm(x, w), w, w))
NORM_AND_PACKED = ca.fuse(lambda x, w: ca.silu_and_mul(ca.rms_norm(x, w)))


def forward(op, *args):
    return [len(op._operation.recipe(args, None, backend).commands) for backend in BACKENDS]


def backward(x, w, *wrt):
    args = x, w, w, 1e-5, -1
    return [len(backward_recipe(ca.layer_norm, x, args, wrt, b).commands) for b in BACKENDS]


#: Named as in the manual's table. `x` has the case's shape, and `w` that of its last axis.
CALLS = {
    "layer_norm": lambda x, w: forward(ca.layer_norm, x, w, w, 1e-5, -1),
    "Its gradient for x": lambda x, w: backward(x, w, "x"),
    "Its gradients for x, weight and bias": lambda x, w: backward(x, w, "x", "weight", "bias"),
    "layer_norm over the channels of NHWC": lambda x, w: forward(
        ca.layer_norm, x.transpose(0, 3, 1, 2), w, w, 1e-5, 1
    ),
    "rms_norm over two axes, with a weight along one": lambda x, w: forward(
        ca.rms_norm, x, w[None, None], 1e-5, (1, 2)
    ),
    "softmax of every other column": lambda x, w: forward(ca.softmax, x[:, ::2], -1),
    "softmax of a transposed array": lambda x, w: forward(ca.softmax, x.T, -1),
    "softmax": lambda x, w: forward(ca.softmax, x, -1),
    "softmax over the first axis": lambda x, w: forward(ca.softmax, x, 0),
    "mean over the first axis": lambda x, w: forward(ca.reduce_mean, x, 0),
    "rope after rms_norm": lambda x, w: forward(NORM_AND_ROPE, x, w),
    "rope": lambda x, w: forward(ca.rope, x, w, w, False),
    "silu_and_mul after rms_norm": lambda x, w: forward(NORM_AND_PACKED, x, w),
}


def kernels(name, shape):
    x = np.empty(shape, "f4")
    return CALLS[name](x, np.empty(shape[-1], "f4"))


def test_the_manuals_table_of_counts():
    page = (ROOT / "docs" / "reductions.md").read_text().replace("`", "")
    rows = re.findall(r"^\| (.+) \| ([\d, x]+) \| (\d+) \| (\d+) \| (\d+) \|$", page, re.MULTILINE)
    assert rows
    for name, shape, *counts in rows:
        sizes = [int(size.replace(",", "")) for size in shape.split(" x ")]
        assert kernels(name, sizes) == list(map(int, counts)), (name, shape)


@pytest.mark.parametrize(
    ("name", "shape", "counts"),
    [
        ("Its gradient for x", (4096, 768), [1, 1, 1]),
        ("Its gradients for x, weight and bias", (512, 768), [2, 2, 2]),
        ("Its gradients for x, weight and bias", (8192, 4096), [2, 3, 3]),
        ("Its gradients for x, weight and bias", (4_194_304, 8), [3, 3, 3]),
        ("layer_norm over the channels of NHWC", (8, 32, 32, 64), [1, 1, 1]),
        ("rms_norm over two axes, with a weight along one", (64, 8, 32), [2, 2, 2]),
        ("softmax of every other column", (512, 1536), [2, 2, 2]),
        ("softmax of a transposed array", (768, 512), [3, 3, 3]),
        ("softmax", (16, 262_144), [1, 1, 6]),
        ("softmax", (16, 262_145), [8, 8, 8]),
        ("softmax over the first axis", (8, 1024), [1, 1, 1]),
        ("mean over the first axis", (64, 1024), [2, 1, 2]),
        ("rope after rms_norm", (64, 4096), [1, 1, 1]),
        ("rope after rms_norm", (64, 8192), [6, 6, 6]),
        ("rope", (64, 8192), [2, 2, 2]),
        ("silu_and_mul after rms_norm", (64, 768), [3, 3, 3]),
    ],
)
def test_the_manuals_rules_for_counts(name, shape, counts):
    assert kernels(name, shape) == counts


def test_the_longest_row_of_one_kernel_on_a_device():
    assert forward(ca.reduce_sum, np.empty((2, 16384), "f4"), -1) == [1, 1, 1]
    assert forward(ca.reduce_sum, np.empty((2, 16385), "f4"), -1) == [1, 1, 3]
    assert forward(ca.reduce_sum, np.empty((2, 32768), "f4"), -1) == [1, 1, 2]


@pytest.mark.parametrize(("dtype", "widest"), [("f4", 4096), ("f8", 2048)])
def test_the_widest_rope_that_joins_a_norm(dtype, widest):
    fits, too_wide = np.empty((2, widest), dtype), np.empty((2, widest + 2), dtype)
    assert forward(NORM_AND_ROPE, fits, fits[0]) == [1, 1, 1]
    assert min(forward(NORM_AND_ROPE, too_wide, too_wide[0])) > 1


@pytest.mark.parametrize(
    ("dtype", "rotates", "most"), [("f4", False, 24), ("f8", False, 12), ("f4", True, 12)]
)
def test_the_most_reductions_in_one_kernel(dtype, rotates, most):
    @ca.fuse
    def many(x, count):
        y = x * sum(ca.reduce_max(x + n) for n in range(count))
        return ca.rope(y, x, x) if rotates else y

    x = np.empty((64, 768), dtype)
    assert [forward(many, x, count) for count in (most, most + 1)] == [[1, 1, 1], [2, 2, 2]]
