"""An elementwise formula with several values per short row, which the row kernel runs."""

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits


@ca.fuse
def formula(x, mean, scale, is_kept, weight):
    return ca.where(is_kept, (x - mean) * scale + weight, scale), mean * scale


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("width", [8, 16, 49, 64, 197, 256, 300, 1024])
def test_it_has_numpys_bits_and_writes_only_its_rows(dtype, width):
    rng, shape = np.random.default_rng(width), (2, 515, width)
    padded = rng.standard_normal((2, 515, width + 3)).astype(dtype)
    x, gaps = padded[..., :width], padded[..., width:].copy()
    mean, scale, weight = (
        rng.standard_normal(own).astype(dtype) for own in ((2, 515, 1), (515, 1), width)
    )
    args = x, mean, scale[::-1], rng.random((2, 515, 1)) < 0.8, weight
    a, b, c, is_kept, d = (each.astype(np.promote_types(dtype, np.float32)) for each in args)
    wanted = np.where(is_kept, (a - b) * c + d, c), np.broadcast_to(b * c, shape)

    assert "@phase" in str(formula.explain(*args))
    for got, want in zip(formula(*args, out=(x, np.empty_like(x))), wanted, strict=True):
        assert_same_bits(got, want.astype(dtype))
    assert_same_bits(padded[..., width:], gaps)
