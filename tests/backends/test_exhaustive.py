"""A GPU gives the CPU's bits for every float32 input. The simulated device rehearses a sample."""

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.formula import arithmetic
from testkit import oracle
from testkit.helpers import assert_same_bits, op_named

pytestmark = pytest.mark.assumption

SHARDS, CHUNK = 16, 1 << 25


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", [pytest.param(0, marks=pytest.mark.rehearsed), *range(1, SHARDS)])
def test_every_activation_on_every_float32(cuda, request, shard):
    step = 1 << 16 | 1 if request.config.simulating else 1
    first, last = (n * (1 << 32) // SHARDS for n in (shard, shard + 1))
    for start in range(first, last, CHUNK * step):
        x = np.arange(start, min(start + CHUNK * step, last), step, dtype=np.uint32).view(
            np.float32
        )
        there, want = cuda.put(x), np.empty_like(x)
        for name in oracle.ACTIVATIONS:
            op, rest = op_named(name)
            got = cuda.get(op(there, *rest, backend="cuda"))
            if not np.array_equal(got.view("u4"), op(x, *rest, out=want).view("u4")):  # quicker
                assert_same_bits(got, want)


@pytest.mark.parametrize("exponent", [-126, 0, 125])
def test_the_short_reciprocal_is_correctly_rounded_for_every_mantissa(cuda, exponent):
    d = (np.arange(1 << 23, dtype=np.uint32) + np.uint32(exponent + 127 << 23)).view(np.float32)
    assert_same_bits(cuda.run(ca.fuse(arithmetic.reciprocal), d), 1 / d)


@pytest.mark.parametrize("scales", [(-90, 0), (-60, -48), (6, 125)], ids=str)
def test_the_short_quotient_is_correctly_rounded(cuda, scales):
    d = (np.arange(1 << 23, dtype=np.uint32) + np.uint32(127 << 23)).view(np.float32)
    n, d = np.ldexp(np.random.default_rng(0).permutation(d), scales[0]), np.ldexp(d, scales[1])
    assert_same_bits(cuda.run(ca.fuse(arithmetic.quotient), n, d), n / d)
