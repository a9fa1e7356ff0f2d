"""A new shape repeats the planner's arithmetic, and gets just what planning it afresh would."""

import statistics
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from cudnn_act.support.sizes import ceil_div, generalise, later
from testkit.helpers import assert_same_bits, normal


def computation(numbers):
    a, b, c = numbers
    tiles = ceil_div(a * b, 7) if a > c else (1 << (b % 5)) - abs(a - b)
    return tiles, [min(a, b, 9), (a + 3).bit_length()], later(divmod, a, 4), c


@given(*[st.tuples(*[st.integers(0, 12)] * 3)] * 2)
@settings(max_examples=400)
def test_a_script_gives_what_the_computation_does_or_declines(example, other):
    script = generalise(computation, example, [True, True, False])
    assert script(example) == computation(example)
    assert script(other) in (None, computation(other))


def test_a_script_serves_all_sizes_that_are_treated_alike():
    script = generalise(computation, (20, 30, 2), [True, True, False])
    assert script((25, 99, 2)) == (354, [9, 5], (6, 1), 2)
    assert script((1, 99, 2)) is script((25, 99, 3)) is None


@pytest.mark.parametrize("use", [hash, int, float, range, lambda n: n / 2, lambda n: n * 0.5])
def test_nothing_can_depend_on_a_size_unnoticed(use):
    with pytest.raises(TypeError):
        generalise(lambda numbers: use(numbers[0]), [3], [True])


def formula(x, w):
    return ca.scale_shift(x, w, axis=-1) - x


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=str)
def test_every_length_gets_the_bits_of_a_fresh_plan(rig, order):
    op, w = ca.fuse(formula), normal(24)
    for length in 5, 6, 1, 0, 7, 64, 2, 24, 257, 1000, 1366, 3001, 3:
        x = normal(np.take((2, length, 24), order), seed=length).transpose(order)
        assert_same_bits(rig.run(op, x, w), x * w - x)
        gradients = (
            rig.run(each.backward, x, x, w, wrt=("x", "w")) for each in (op, ca.fuse(formula))
        )
        for got, want in zip(*gradients, strict=True):
            assert_same_bits(got, want)


def python_calls(function, *args):
    """How many Python functions a call enters. Unlike its time, that is the same in every run."""
    events, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(before)
    return events.count("call")


def test_two_thousand_lengths_are_planned_a_few_times_and_all_stay():
    op, data, w = ca.fuse(lambda x, w, n: formula(x, w) * n), np.ones((2002, 8)), np.ones(8)

    def step(length, number):
        op(data[:length], w, number), op.backward(data[:length], data[:length], w, number)

    # Each round has its own number, so that no call is replayed.
    first, again = ([python_calls(step, n, number) for n in range(2, 2002)] for number in (1, 2))
    usual = statistics.median(first)
    assert usual < 4 * statistics.median(again)
    assert sum(cost > 2 * usual for cost in first) < 40
    assert max(again[1:]) < min(first)


def test_a_new_length_is_still_checked():
    op = ca.fuse(lambda a, b: a + b)
    for length in range(2, 9):
        op(np.ones(length), np.ones(length))
    with pytest.raises(ValueError, match=r"a \(9,\), b \(10,\)"):
        op(np.ones(9), np.ones(10))
    memory = np.ones(30)
    for length in range(2, 11):
        op(memory[:length], 1.0, out=memory[10:][:length])
    with pytest.raises(ValueError, match="overlaps"):
        op(memory[:11], 1.0, out=memory[10:][:11])


def test_a_number_that_is_a_count_in_one_variant_stays_a_number_in_another():
    traces = []

    @ca.fuse
    def repeated(x, n, loop):
        traces.append(loop)
        return sum(x for _ in range(n)) if loop else x * n

    for n in 2, 3, 4:
        assert repeated(np.ones(1), n, True) == repeated(np.ones(1), n, False) == n
    assert traces.count(False) == 1
