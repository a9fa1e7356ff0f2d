"""Helpers that several test modules use."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import cudnn_act as ca
from cudnn_act.calls.arguments import Arguments
from cudnn_act.calls.backward import plan_backward
from cudnn_act.calls.call import Request

ROOT = Path(__file__).parent.parent


def op_named(name):
    """An op and its arguments after x, for a name of the oracle's."""
    return (ca.gelu, ("tanh",)) if name == "gelu_tanh" else (getattr(ca, name), ())


def normal(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape) * 2).astype(dtype)


def assert_same_bits(got, want):
    """Equal encodings, so that the sign of zero counts. Any NaN matches any other."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    unsigned = f"u{got.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (got.view(unsigned) != want.view(unsigned)) & ~(np.isnan(got) & np.isnan(want))
    assert not differs.any(), (
        f"{differs.sum()} differ, first at {np.argwhere(differs)[0]}: "
        f"{got[differs][:4]} != {want[differs][:4]}"
    )


def backward_recipe(op, dy, args, wrt, backend, out=None):
    """How a gradient would run, as `explain` has it for a result."""
    operation, outs = op._operation, out or [None] * len(wrt)
    dys = dy if isinstance(dy, tuple) else (dy,)
    added = [*(("dy", each) for each in dys), ("y", None), *(("out", o) for o in outs)]
    request = Request(backend, None, dys is dy, wrt, dry=True)
    return operation._cache.find(
        plan_backward, request, Arguments("", operation.names, args, added)
    )


def python(code, *, check=True, timeout=300, **environment):
    """Run code in a fresh interpreter that sees no GPU, real or simulated."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        timeout=timeout,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment},
        check=False,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


@ca.fuse
def block(x, w, b, skip):
    return ca.silu(ca.scale_shift(x, w, b, axis=1)) + skip


@ca.fuse
def lstm_cell(i, f, g, o, c):
    c = ca.sigmoid(f) * c + ca.sigmoid(i) * ca.tanh(g)
    return ca.sigmoid(o) * ca.tanh(c), c
