"""Work on broadcast operands alone is done once per value, and changes no bit."""

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, normal


@ca.fuse
def batch_norm(x, mean, variance, row):
    return ca.relu((x - mean) * ca.rsqrt(variance + 1e-5)) * ca.sigmoid(row)


def arrays(dtype):
    mean, variance = abs(normal((2, 6, 1, 1), dtype, seed=1))
    return normal((3, 6, 5, 8), dtype), mean, variance, normal(8, dtype, seed=2)


def spread(operands):
    return [each.copy() for each in np.broadcast_arrays(*operands)]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_the_bits_are_those_of_full_size_operands(rig, dtype):
    small, dy = arrays(dtype), normal((3, 6, 5, 8), dtype, seed=3)
    assert_same_bits(rig.run(batch_norm, *small), batch_norm(*spread(small)))
    assert_same_bits(
        rig.run(batch_norm.backward, dy, *small), batch_norm.backward(dy, *spread(small))
    )


def test_the_work_is_counted_once_per_value():
    small = arrays("f4")
    assert batch_norm.explain(*small).flops * 4 < batch_norm.explain(*spread(small)).flops


def test_a_plan_sees_new_statistics():
    x, mean, variance, row = arrays("f4")
    plan = batch_norm.bind(x, mean, variance, row)
    variance *= 4
    assert_same_bits(plan(), batch_norm(*spread((x, mean, variance, row))))
