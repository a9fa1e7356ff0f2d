"""The largest errors of the ops of whole rows, beside torch's, for docs/reductions.md."""

import itertools

import numpy as np

import cudnn_act as ca
from cudnn_act.ops.define import definition_of
from testkit import norms
from testkit.helpers import normal
from tools import documents

WIDTHS = (3, 16, 80, 768, 4096, 50_257)
#: Standard deviations and means.
DISTRIBUTIONS = ((0.01, 0), (1, 0), (10, 0), (1, 1000))


def largest_errors(name):
    found = []
    widths = [width + width % 2 for width in WIDTHS] if name == "rope" else WIDTHS
    for width, (spread, mean) in itertools.product(widths, DISTRIBUTIONS):
        x = (normal((2**21 // width, width), "f8", width) * spread / 2 + mean).astype("f4")
        args, want, scale = norms.reference(name, x, np.float64)
        both = getattr(ca, name)(x, *args), norms.by_torch(name, x, *args)
        found.append([norms.ulps(each, want, scale).max() for each in both])
    return np.max(found, 0)


def write():
    """Gives a complaint for each op that is past its bound."""
    rows, failed = [], []
    for name in norms.BOUNDED:
        bound, errors = definition_of(getattr(ca, name)).max_ulp, largest_errors(name)
        rows.append([f"`{name}`", bound, *(f"{e:.2f}" if e < 100 else f"{e:.1e}" for e in errors)])
        failed += [f"{name} is {errors[0]:.3f} ULP off"] * int(errors[0] > bound)
    table = documents.table(["Op", "Bound", "This library", "torch"], rows)
    documents.replace_section("reductions.md", "row_accuracy", table)
    return failed
