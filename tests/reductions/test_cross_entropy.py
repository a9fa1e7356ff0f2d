"""`cross_entropy` on each device, against its definition in wider arithmetic."""

import array

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.calls.runner import Runner
from cudnn_act.ops.define import definition_of
from testkit import norms
from testkit.helpers import assert_same_bits, backward_recipe, normal
from tests.api.test_streams import read, side_stream

BOUND = definition_of(ca.cross_entropy).max_ulp
X, LABELS = normal((5, 7)), np.array([1, 6, -100, 0, 3])


def exact(x, labels, ignore_index=-100, reduction="mean", label_smoothing=0.0, axis=-1):
    """The loss, and the gradient of its sum."""
    logs = norms.exact_log_softmax(np.moveaxis(x, axis, -1).astype(np.longdouble))
    counted = labels.astype(int) != ignore_index
    is_label = np.arange(logs.shape[-1]) == labels[..., None]
    losses = -np.where(is_label, logs, 0).sum(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * logs.mean(-1)
    slopes = np.where(is_label, np.expm1(logs) + label_smoothing, np.exp(logs))
    slopes = np.where(counted[..., None], slopes - label_smoothing / logs.shape[-1], 0)
    losses, rows = np.where(counted, losses, 0), counted.sum() if reduction == "mean" else 1
    loss = losses if reduction == "none" else losses.sum() / rows
    return loss, np.moveaxis(slopes, -1, axis) / rows


def found(rig, x, labels, **options):
    loss = rig.run(ca.cross_entropy, x, labels, **options)
    return loss, rig.run(ca.cross_entropy.backward, np.ones_like(loss), x, labels, **options)


def assert_right(rig, x, labels, **options):
    for got, want in zip(
        found(rig, x, labels, **options), exact(x, labels, **options), strict=True
    ):
        assert (got.shape, got.dtype) == (want.shape, x.dtype)
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-7 * ("label_smoothing" in options))


@pytest.mark.parametrize("reduction", ["mean", "none", "sum"])
def test_each_reduction(rig, reduction):
    assert_right(rig, X, LABELS, reduction=reduction)


def test_smoothing_and_an_ignored_label_that_is_a_class(rig):
    assert_right(rig, X, np.array([1, 6, 3, 0, 3]), ignore_index=3, label_smoothing=0.25)


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8"])
def test_labels_of_each_integer_dtype(rig, dtype):
    """The ignored label has the top bit set, which a load of the other signedness would change."""
    info = np.iinfo(dtype)
    ignored = -3 if info.min else int(info.max)
    labels = np.array([1, 6, ignored, 0, 3], dtype)
    got = rig.run(ca.cross_entropy, X, labels, ignored, "none")
    assert_same_bits(got, ca.cross_entropy(X, LABELS, reduction="none"))


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize(("shape", "axis"), [((2, 19, 5, 6), 1), ((3, 40), 0), ((7,), 0)])
def test_any_axis(rig, shape, axis):
    x = normal(shape)
    assert_right(
        rig, x, np.asarray(normal(shape, seed=1).argmax(axis)), axis=axis, reduction="none"
    )


@pytest.mark.slow_on_opencl
def test_the_shifted_views_of_a_language_model(rig):
    x, tokens = normal((3, 6, 7)), normal((3, 6, 7), seed=1).argmax(-1)
    assert_right(rig, x[:, :-1], tokens[:, 1:])


@pytest.mark.slow_on_opencl
def test_a_vocabulary_has_the_same_bits_on_every_device(accelerator):
    x, labels = normal((2, 50_257)), np.array([50_256, 17])
    want = ca.cross_entropy(x, labels), ca.cross_entropy.backward(1.0, x, labels)
    for got, each in zip(found(accelerator, x, labels), want, strict=True):
        assert_same_bits(got, each)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("classes", [2, 3, 80, 1000, 50_257, 262_144])
def test_the_bound_holds_for_tiny_losses_and_large_logits(dtype, classes):
    for spread, mean in (0.01, 0), (1, 0), (10, 0), (3, 1e4):
        x = (normal((max(2**16 // classes, 2), classes), "f8") * spread + mean).astype(dtype)
        labels = np.arange(len(x)) % classes
        x[np.arange(len(x))[::2], labels[::2]] = x[::2].max(-1) + 25
        want, slopes = exact(x, labels, reduction="none")
        got = ca.cross_entropy(x, labels, reduction="none")
        assert want[0] < 1e-5
        assert norms.ulps(got, want).max() <= BOUND
        # As in a softmax, an exponential takes on the absolute error of the sum's logarithm.
        dx = ca.cross_entropy.backward(np.ones_like(got), x, labels, reduction="none")
        assert norms.ulps(dx, slopes).max() <= 16


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_logits_give_a_float32_loss_and_take_no_other_large_array(dtype):
    x, labels = normal((6, 1000), dtype), np.arange(6) * 111
    (want, slopes), got = exact(x.astype("f8"), labels), ca.cross_entropy(x, labels)
    assert got.dtype == np.float32
    assert norms.ulps(got, want) <= BOUND
    dx = ca.cross_entropy.backward(1024.0, x, labels)
    assert dx.dtype == dtype
    assert norms.ulps(dx, 1024 * slopes).max() <= 1
    values = (x, labels, -100, "mean", 0.0, -1)
    forward = ca.cross_entropy._operation.recipe(values)
    backward = backward_recipe(ca.cross_entropy, got, values, ("logits",), "cpu")
    for recipe, full in (forward, 1), (backward, 2):
        assert [s.dtype for s in recipe.specs if np.prod(s.shape) > 1000] == [x.dtype.name] * full
        assert sum(command.task.layout.size == x.size for command in recipe.commands) == 1


def test_infinite_logits_and_nan_in_an_ignored_row(rig):
    x = X.copy()
    x[0, 2:], x[1, 6], x[2] = -np.inf, -np.inf, np.nan
    loss, dx = found(rig, x, LABELS, reduction="none")
    with np.errstate(invalid="ignore"):
        want, slopes = exact(x, LABELS, reduction="none")
    assert (loss[1], loss[2], dx[1, 6]) == (np.inf, 0, -1)
    np.testing.assert_allclose(loss, want, rtol=1e-6)
    np.testing.assert_allclose(dx, slopes, rtol=2e-6)


def test_an_empty_batch(rig):
    x, labels = X[:0], LABELS[:0]
    loss, dx = found(rig, x, labels)
    assert np.isnan(loss)
    assert dx.shape == (0, 7)
    assert rig.run(ca.cross_entropy, x, labels, reduction="sum") == 0
    assert rig.run(ca.cross_entropy, x, labels, reduction="none").shape == (0,)


def test_one_class():
    assert ca.cross_entropy(X[:2, :1], [0, -100]) == 0
    with pytest.raises(ValueError, match="label 1 is out of range for 1 classes"):
        ca.cross_entropy(X[:2, :1], [0, 1])


@pytest.mark.parametrize("bad", [7, -1, 2**32 + 1, -(2**63)])
def test_a_bad_label_is_an_error_on_the_host(bad):
    labels, loss, dx = LABELS.copy(), np.full(5, 9, "f4"), np.full_like(X, 9)
    for _ in range(3):  # no short cut for repeated calls may skip the check
        ca.cross_entropy(X, labels, reduction="none", out=loss)
        ca.cross_entropy.backward(1.0, X, labels, out=dx)
    plan = ca.cross_entropy.bind(X, labels, reduction="none", out=loss)
    labels[4], loss[:], dx[:] = bad, 9, 9
    for call in (
        plan,
        lambda: ca.cross_entropy(X, labels, reduction="none", out=loss),
        lambda: ca.cross_entropy.backward(1.0, X, labels, out=dx),
    ):
        with pytest.raises(ValueError, match=f"label {bad} is out of range for 7 classes"):
            call()
    assert (loss == 9).all()
    assert (dx == 9).all()


def test_a_repeated_call_is_replayed_on_the_labels_that_it_gets(monkeypatch):
    def both(labels):
        return ca.cross_entropy(X, labels), ca.cross_entropy.backward(1.0, X, labels)

    other = np.roll(LABELS, 1)
    want = both(other)
    both(LABELS)
    monkeypatch.setattr(Runner, "launch", None)
    for found, wanted in zip(both(other), want, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_bad_label_is_nan_for_its_row_on_a_device(accelerator):
    loss, dx = found(accelerator, X, np.array([7, 6, -100, -1, 2**32 + 1]), reduction="none")
    assert np.isnan(loss).tolist() == [True, False, False, True, True]
    assert (np.isnan(dx) == np.isnan(loss)[:, None]).all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": LABELS * 1.0}, TypeError, "labels must be an array of integers, got float64"),
        ({"labels": [1.0] * 5}, TypeError, "labels must be an array of integers, got float64"),
        ({"labels": LABELS > 0}, TypeError, "labels must be an array of integers, got bool"),
        ({"labels": None}, TypeError, "labels must be an array of integers, got None"),
        ({"labels": LABELS[:4]}, ValueError, r"has shape \(4,\), but must have shape \(5,\)"),
        ({"labels": LABELS[:, None]}, ValueError, r"must have shape \(5,\)"),
        ({"labels": LABELS[:1]}, ValueError, r"must have shape \(5,\)"),
        ({"labels": 1}, ValueError, r"must have shape \(5,\)"),
        ({"logits": X.astype(int)}, TypeError, r"int64 are not supported.*astype\('float32'\)"),
        ({"logits": 1.0}, ValueError, "out of range for an array with 0 axes"),
        ({"reduction": "avg"}, ValueError, "reduction must be 'mean' or 'sum' or 'none'"),
        ({"label_smoothing": 1.5}, ValueError, "must be a number from 0 to 1, got 1.5"),
        ({"label_smoothing": np.nan}, ValueError, "must be a number from 0 to 1, got nan"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer, got 0.5"),
        ({"ignore_index": X[0]}, TypeError, "ignore_index must be an integer, got an array"),
        ({"axis": 2}, ValueError, "axis 2 is out of range"),
        ({"axis": None}, TypeError, "axis must be an integer"),
        ({"axis": (0, 1)}, TypeError, "axis must be an integer"),
        ({"reduction": "none"}, ValueError, r"out has shape \(\), but must have shape \(5,\)"),
        (
            {"logits": np.broadcast_to(X[:, :1], (5, 2**24 + 1))},
            ValueError,
            "at most 16,777,216 classes",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, error, message):
    out = np.full((), 9, "f4")
    with pytest.raises(error, match=message):
        ca.cross_entropy(**{"logits": X, "labels": LABELS, **change}, out=out)
    assert out == 9


def test_labels_may_be_lists_buffers_or_one_number():
    want = ca.cross_entropy(X, LABELS, reduction="none")
    for labels in LABELS.tolist(), tuple(LABELS), array.array("i", LABELS), LABELS.astype(">i4"):
        assert_same_bits(ca.cross_entropy(X, labels, reduction="none"), want)
    assert ca.cross_entropy(X[1], 6) == ca.cross_entropy(X[1], LABELS[1]) == want[1]
    assert ca.cross_entropy(X[:0], [], reduction="sum") == 0


def test_out_may_be_strided_and_the_gradient_may_overwrite_the_logits(rig):
    x, labels, dy = rig.put(X), rig.put(LABELS), normal(10)[::2]
    out = rig.put(np.zeros(10, "f4")[::2])
    assert ca.cross_entropy(x, labels, reduction="none", out=out) is out
    ca.cross_entropy.backward(rig.put(dy), x, labels, reduction="none", out=x)
    want, slopes = exact(X, LABELS, reduction="none")
    np.testing.assert_allclose(rig.get(out), want, rtol=1e-6)
    np.testing.assert_allclose(rig.get(x), dy[:, None] * slopes, rtol=2e-6)


def test_on_a_stream_and_in_a_graph(cuda):
    x, labels, stream = cuda.put(X), cuda.put(LABELS), side_stream(cuda)
    loss = ca.cross_entropy(x, labels, stream=stream)
    assert read(cuda, loss, stream) == ca.cross_entropy(X, LABELS)
    plan = ca.cross_entropy.bind(x, labels)
    stream.begin_capture()
    loss = plan(stream)
    graph = stream.end_capture()
    ca.scale_shift(x, -1.0, out=x, stream=stream)
    graph.launch(stream)
    assert read(cuda, loss, stream) == ca.cross_entropy(-X, LABELS)


def test_in_a_fused_function_the_reduced_axes_stay():
    @ca.fuse
    def capped(x, labels, cap):
        return ca.cross_entropy(cap * ca.tanh(x / cap), labels, reduction="none")

    inner = np.tanh(X.astype("f8") / 3)
    want, slopes = exact(3 * inner, LABELS, reduction="none")
    np.testing.assert_allclose(capped(X, LABELS, 3.0), want[:, None], rtol=2e-6)
    dx = capped.backward(np.ones((5, 1), "f4"), X, LABELS, 3.0)
    np.testing.assert_allclose(dx, slopes * (1 - inner**2), rtol=1e-5)
    with pytest.raises(ValueError, match="label 7 is out of range"):
        capped(X, abs(LABELS) % 7 + 1, 3.0)
    with pytest.raises(TypeError, match="int64 are not supported"):
        ca.fuse(lambda x, labels: ca.cross_entropy(x, labels) * labels)(X, LABELS)


def test_integers_are_refused_everywhere_else(rig):
    x, n = rig.put(X), rig.put(X.astype(np.int32))
    for call in (
        lambda: ca.relu(n),
        lambda: ca.where(n, x, x),
        lambda: ca.dequantize(n, 1.0),
        lambda: ca.rms_norm(x, n),
        lambda: ca.relu.backward(n, x),
        lambda: ca.relu(x, out=n),
        lambda: ca.fuse(lambda n: n)(n),
    ):
        with pytest.raises(TypeError, match="arrays of dtype int32 are not supported"):
            call()


@pytest.mark.slow
def test_more_than_2_to_the_31_logits():
    rows, classes = 8200, 262_144
    x, labels = np.zeros((rows, classes), np.float16), np.arange(rows) * 31
    chosen = [0, 8191, 8192, rows - 1]
    x[chosen] = normal((4, classes), np.float16)
    want, slopes = exact(x[chosen], labels[chosen], reduction="none")
    losses = ca.cross_entropy(x, labels, reduction="none")
    assert norms.ulps(losses[chosen], want).max() <= BOUND
    np.testing.assert_allclose(np.delete(losses, chosen), np.log(classes), rtol=1e-6)
    ca.cross_entropy.backward(float(rows), x, labels, out=x)
    assert norms.ulps(x[chosen], slopes).max() <= 1
