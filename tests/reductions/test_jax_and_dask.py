"""Formulas that reduce, under JAX's transforms and sharding, and on Dask's blocks."""

import functools

import numpy as np
import pytest

import cudnn_act as ca
from testkit import norms
from testkit.helpers import assert_same_bits, normal
from testkit.norms import as_tuple
from tests.reductions.cases import each_case


def arguments(formula, dtype="f4"):
    return [normal(shape, dtype, n) for n, shape in enumerate(norms.CASES[formula])]


@pytest.fixture
def pair(jax, formula):
    """Our op, the same in JAX's ops, and their arguments."""
    plain = functools.partial(formula, norms.Plain(jax.numpy))
    return norms.fused(formula), plain, list(map(jax.numpy.asarray, arguments(formula)))


def gradient_of(jax, function, count):
    def loss(*args):
        return sum(jax.numpy.sin(y / 4).sum() for y in as_tuple(function(*args)))

    return jax.grad(loss, tuple(range(count)))


def assert_close(jax, got, want):
    assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, want)
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(mine, theirs, 2e-4, 2e-4)


@each_case
def test_values_tangents_and_two_derivatives(jax, pair):
    ours, theirs, args = pair

    def everything(function, *args):
        first = gradient_of(jax, function, len(args))
        return jax.jvp(function, args, args), first(*args), gradient_of(jax, first, 1)(*args)

    assert_close(jax, *(jax.jit(everything, static_argnums=0)(f, *args) for f in (ours, theirs)))


@each_case
def test_batches_of_one_argument_and_gradients_per_sample(jax, pair):
    ours, theirs, (*args, last) = pair
    batch, axes = jax.numpy.stack([last, last / 2], -1), (*[None] * len(args), -1)

    def both(function):
        return jax.jit(
            jax.vmap(lambda *a: (function(*a), gradient_of(jax, function, len(a))(*a)), axes)
        )

    assert_close(jax, both(ours)(*args, batch), both(theirs)(*args, batch))


def test_a_reduction_can_be_transposed_and_its_backward_traced(jax):
    x, dy = jax.numpy.asarray(normal((3, 4))), jax.numpy.asarray(normal((1, 4)))
    (spread,) = jax.linear_transpose(lambda x: ca.reduce_mean(x, 0), x)(dy)
    np.testing.assert_allclose(spread, np.repeat(dy / 3, 3, 0), 1e-6)
    traced = jax.jit(lambda x, w: ca.rms_norm.backward(x, x, w, wrt=("x", "weight")))(x, dy[0])
    assert_close(jax, traced, ca.rms_norm.backward(x, x, dy[0], wrt=("x", "weight")))


def mesh_of(jax, kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    return jax.make_mesh((4,), ("devices",), types, devices=jax.devices("cpu"))


def sharded(jax, mesh, array, axis):
    spec = [None] * array.ndim
    if array.ndim == 3 and array.shape[axis] % 4 == 0:
        spec[axis] = "devices"
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("formula", [norms.add_norm, norms.batch_norm, norms.uneven])
def test_sharded_arrays_give_the_same_values_even_along_a_reduced_axis(jax, pair, axis, kind):
    (ours, theirs, args), mesh = pair, mesh_of(jax, kind)
    want = theirs(*args), gradient_of(jax, theirs, len(args))(*args)
    with jax.set_mesh(mesh):
        spread = [sharded(jax, mesh, arg, axis) for arg in args]
        got = jax.jit(lambda *a: (ours(*a), gradient_of(jax, ours, len(a))(*a)))(*spread)
    assert_close(jax, got, want)


@pytest.mark.parametrize(
    ("formula", "kind"), [(norms.add_norm, "Explicit"), (norms.norm_and_rope, "Auto")]
)
def test_a_sharded_batch_is_not_gathered(jax, pair, kind):
    (ours, theirs, args), mesh = pair, mesh_of(jax, kind)
    spread = [sharded(jax, mesh, arg, 0) for arg in args]
    step = jax.jit(lambda *a: (as_tuple(ours(*a)), gradient_of(jax, ours, len(a))(*a)))
    with jax.set_mesh(mesh):
        assert "all-gather" not in step.lower(*spread).compile().as_text()
        results, gradients = step(*spread)
    assert results[0].sharding.is_equivalent_to(spread[0].sharding, 3)
    assert_close(jax, gradients, gradient_of(jax, theirs, len(args))(*args))
    assert_close(jax, ours(*spread), theirs(*args))


@ca.fuse
def with_a_total_of_the_weight(x, w):
    """Its second result lacks the axis along which a call is cut into shards or blocks."""
    return ca.rms_norm(x, w), ca.reduce_sum(w * w)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_result_may_lack_the_sharded_axis(jax, kind):
    x, w, mesh = normal((4, 3, 8)), normal(8, seed=1), mesh_of(jax, kind)
    op = with_a_total_of_the_weight
    want = op(x, w), gradient_of(jax, op, 2)(x, w)
    with jax.set_mesh(mesh):
        step = jax.jit(lambda *a: (op(*a), gradient_of(jax, op, 2)(*a)))
        assert_close(jax, step(sharded(jax, mesh, x, 0), w), want)


def test_shard_map(jax):
    x, w = jax.numpy.asarray(normal((8, 6))), jax.numpy.asarray(normal(6))
    specs = {"in_specs": (jax.P("devices"), jax.P()), "out_specs": jax.P("devices")}
    ours = jax.shard_map(lambda x, w: ca.layer_norm(x, w), mesh=mesh_of(jax, "Auto"), **specs)
    found = (
        gradient_of(jax, f, 2)(x, w) for f in (jax.jit(ours), norms.Plain(jax.numpy).layer_norm)
    )
    assert_close(jax, *found)


def test_shard_map_may_leave_a_reduced_axis_to_xla(jax):
    types = (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 2), ("batch", "model"), types, devices=jax.devices("cpu"))
    x, rows = normal((8, 6)), jax.P("batch")
    ours = jax.shard_map(
        lambda x: ca.softmax(x),
        mesh=mesh,
        in_specs=rows,
        out_specs=rows,
        axis_names={"batch"},
    )
    spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch", "model")))
    assert_same_bits(np.asarray(jax.jit(ours)(spread)), ca.softmax(x))


@pytest.fixture
def da(need):
    return need("dask.array")


@each_case
@pytest.mark.parametrize("chunks", [2, (1, 2, 3)], ids=str)
def test_dask_merges_chunks_along_reduced_axes(da, formula, chunks):
    op, args = norms.fused(formula), arguments(formula, "f8")
    lazy = [da.from_array(arg, chunks if arg.ndim == 3 else 3) for arg in args]
    want, wrt = op(*args), op._operation.names[: len(args)]
    got = (*as_tuple(op(*lazy)), *op.backward(want, *lazy, wrt=wrt))
    for mine, theirs in zip(
        got, (*as_tuple(want), *op.backward(want, *args, wrt=wrt)), strict=True
    ):
        assert (mine.shape, mine.dtype, mine.compute().shape) == (theirs.shape, "f8", theirs.shape)
        np.testing.assert_allclose(mine.compute(), theirs, 1e-10, 1e-10)


def test_dask_keeps_the_other_chunks_and_refuses_bad_calls_at_once(da):
    x = normal((6, 8), "f2")
    codes, scale = ca.quantize_dynamic(lazy := da.from_array(x, 3), "int8")
    assert (codes.chunks, scale.chunks) == (((3, 3), (8,)), ((3, 3), (1,)))
    for got, want in zip((codes, scale), ca.quantize_dynamic(x, "int8"), strict=True):
        assert_same_bits(got.compute(), want)
    np.testing.assert_array_equal(ca.reduce_sum(lazy[:, :0]).compute(), np.zeros((6, 1)))
    assert_same_bits(ca.reduce_max(lazy, (0, 1)).compute(), x.max(keepdims=True))
    with pytest.raises(ValueError, match="out of range"):
        ca.softmax(lazy, 2)
    with pytest.raises(ValueError, match="does not fit"):
        ca.rms_norm(lazy, x[0, :3])


def test_a_dy_that_every_block_would_see_is_counted_once(da):
    op, x, w = with_a_total_of_the_weight, normal((6, 8), "f8"), normal(8, "f8", 1)
    dy, lazy = op(x, w), da.from_array(x, 2)
    got = op.backward(dy, lazy, w, wrt="w").compute()
    np.testing.assert_allclose(got, op.backward(dy, x, w, wrt="w"), 1e-10)


def test_a_numpy_array_in_front_does_not_merge_the_blocks_of_a_dask_array(da):
    op, x = ca.fuse(lambda a, b: ca.softmax(a + b)), normal((6, 8))
    y = op(x, da.from_array(x, 3))
    assert y.chunks == ((3, 3), (8,))
    assert_same_bits(y.compute(), op(x, x))
