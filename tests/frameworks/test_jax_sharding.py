"""Ops on a mesh of four devices, beside the same formulas in JAX's own ops."""

import contextlib
import re

import numpy as np
import pytest

import cudnn_act as ca
from testkit import helpers
from testkit.helpers import assert_same_bits

AUTO, EXPLICIT, MIXED = ("Auto", "Auto"), ("Explicit", "Explicit"), ("Explicit", "Auto")
both_kinds = pytest.mark.parametrize("kinds", [AUTO, EXPLICIT], ids="-".join)
every_kind = pytest.mark.parametrize("kinds", [AUTO, EXPLICIT, MIXED], ids="-".join)


@pytest.fixture(autouse=True)
def _in_float64(jax):
    """In float32, JAX's own slope of tanh is too far off to be an oracle."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def normal(shape, seed=0):
    return helpers.normal(shape, "f8", seed)


@ca.fuse
def gated(x, w):
    """Two results, a channel array, and an array that is broadcast along the other axes."""
    return ca.silu(ca.scale_shift(x, w, axis=-2)), ca.tanh(x) * w


@pytest.fixture(scope="module")
def jaxs_gated(jax):
    return lambda x, w: (jax.nn.silu(x * w[:, None]), jax.numpy.tanh(x) * w)


def mesh_of(jax, kinds, shape=(2, 2)):
    """A mesh with the axes i and j, or only i."""
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    types = tuple(getattr(jax.sharding.AxisType, kind) for kind in kinds[: len(shape)])
    return jax.sharding.Mesh(devices, ("i", "j")[: len(shape)], axis_types=types)


def put(jax, mesh, array, *spec):
    return jax.device_put(array, jax.NamedSharding(mesh, jax.P(*spec)))


def loss_of(function):
    return lambda *arrays: sum((y**2).sum() for y in function(*arrays))


def assert_agree(jax, found, want):
    """The same values, types and shardings."""

    def compare(ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11)
        assert ours.dtype == theirs.dtype
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)
        assert jax.typeof(ours).sharding.spec == jax.typeof(theirs).sharding.spec

    jax.tree.map(compare, found, want)


def gathers(compiled):
    return "all-gather" in compiled.as_text()


def kernel_operands(compiled):
    """For each of our calls in a compiled program, the shapes that one device passes to it."""
    calls = re.findall(r"python_cpu_callback.*?layout_constraints=(.*?[]}]})", compiled.as_text())
    return [re.findall(r"\[(.*?)\]", call) for call in calls]


@both_kinds
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_replicated_weights_gradient_is_summed_over_the_devices(jax, kinds, check_vma):
    mesh = mesh_of(jax, kinds, (4,))
    x, w = put(jax, mesh, np.arange(1, 9, dtype="f4"), "i"), put(jax, mesh, np.float32(1))
    specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": jax.P(), "check_vma": check_vma}
    for product in lambda x, w: ca.relu(x) * w, ca.fuse(lambda x, w: ca.relu(x) * w):
        total = jax.shard_map(
            lambda x, w, f=product: jax.lax.psum(f(x, w).sum(), "i"), mesh=mesh, **specs
        )
        with jax.set_mesh(mesh):
            assert jax.jit(jax.grad(total, 1))(x, w) == 36
    with jax.set_mesh(mesh):
        assert jax.grad(total, 1)(x, w) == 36


@pytest.mark.parametrize(
    ("kinds", "manual", "check_vma"),
    [
        (AUTO, "ij", True),
        (AUTO, "ij", False),
        (EXPLICIT, "ij", True),
        (AUTO, "i", True),
        (AUTO, "i", False),
        (EXPLICIT, "i", True),
    ],
)
def test_transforms_inside_and_outside_shard_map(jax, jaxs_gated, kinds, manual, check_vma):
    mesh, spec = mesh_of(jax, kinds), jax.P(*manual)
    x, w = put(jax, mesh, normal((4, 2, 4, 4)), "i", "j"), put(jax, mesh, normal(4, seed=1))

    def mapped(function, out_specs):
        options = {"axis_names": set(manual), "check_vma": check_vma}
        return jax.shard_map(function, in_specs=(spec, jax.P()), out_specs=out_specs, **options)

    def everything(f):
        def batched(function):
            return lambda x, w: jax.vmap(function, (None, 0), 2)(x, jax.numpy.stack([w, -w]))

        def inner_gradient(x, w):
            dx, dw = jax.grad(loss_of(f), (0, 1))(x, w)
            return dx * dw

        total = mapped(lambda x, w: jax.lax.psum(loss_of(f)(x, w), tuple(manual)), jax.P())
        return lambda x, w: {
            "values": mapped(f, spec)(x, w),
            "jvp": jax.jvp(mapped(f, spec), (x, w), (x + 1, w - 1)),
            "grad outside": jax.grad(total, (0, 1))(x, w),
            "grad inside": mapped(inner_gradient, spec)(x, w),
            "second order": jax.grad(lambda w: (jax.grad(total, 1)(x, w) * w).sum())(w),
            "vmap outside": batched(mapped(f, spec))(x, w),
            "vmap inside": mapped(batched(f), spec)(x, w),
        }

    with jax.set_mesh(mesh):
        compiled = jax.jit(everything(gated)).lower(x, w).compile()
        want = jax.jit(everything(jaxs_gated)).lower(x, w).compile()
    assert_agree(jax, compiled(x, w), want(x, w))
    # JAX 0.10.2's shard_map itself gathers along the explicit axes that it leaves alone.
    assert not gathers(compiled) or (kinds is EXPLICIT and manual == "i" and gathers(want))


@pytest.mark.parametrize("check_vma", [True, False])
def test_backward_inside_shard_map_is_jaxs_vjp(jax, jaxs_gated, check_vma):
    mesh, rows = mesh_of(jax, AUTO), jax.P("i")
    x, w = put(jax, mesh, normal((8, 4, 4)), "i"), put(jax, mesh, normal(8, seed=1), "j")
    specs = {"in_specs": (rows, jax.P("j")), "out_specs": (rows, jax.P("j"))}

    def run(backward):
        def body(x, w):
            return backward((x * w, x + w), x, w)

        return jax.jit(jax.shard_map(body, mesh=mesh, check_vma=check_vma, **specs))(x, w)

    found = run(lambda dy, x, w: gated.backward(dy, x, w, wrt=("x", "w")))
    assert_agree(jax, found, run(lambda dy, x, w: jax.vjp(jaxs_gated, x, w)[1](dy)))


def test_backward_leaves_a_reduced_weights_gradient_unreduced(jax):
    mesh, host = mesh_of(jax, EXPLICIT, (4,)), normal((8, 4))
    specs = jax.P("i"), jax.P(None, reduced={"i"})

    @jax.jit
    def gradient(x, slope):
        def body(x, slope):
            return ca.prelu.backward(x, x, slope, wrt="slope")

        mapped = jax.shard_map(body, in_specs=specs, out_specs=jax.P(None, unreduced={"i"}))
        return jax.sharding.reshard(mapped(*jax.sharding.reshard((x, slope), specs)), jax.P())

    with jax.set_mesh(mesh):
        np.testing.assert_allclose(gradient(host, normal(4)), (np.minimum(host, 0) ** 2).sum(0))


def test_an_array_that_is_yet_to_be_summed_is_refused(jax):
    mesh = mesh_of(jax, EXPLICIT, (4,))
    x, unreduced = put(jax, mesh, normal((8, 4)), "i"), jax.P(unreduced={"i"})
    function = jax.jit(lambda x: ca.relu(jax.numpy.dot(x.T, x, out_sharding=unreduced)))
    with jax.set_mesh(mesh), pytest.raises(Exception, match=r"(?s)unreduced.*those of relu"):
        function.trace(x)


def test_a_partly_manual_mesh_need_not_name_its_devices(jax):
    mesh, rows = mesh_of(jax, AUTO), jax.P("i")
    x = put(jax, mesh, normal((8, 4)), "i", "j")
    options = {"mesh": mesh.abstract_mesh, "in_specs": rows, "out_specs": rows, "axis_names": {"i"}}
    compiled = jax.jit(jax.shard_map(ca.silu, **options)).lower(x).compile()
    assert_agree(jax, compiled(x), jax.nn.silu(x))
    assert kernel_operands(compiled) == [["4,2"]]


def test_shard_map_knows_that_a_result_varies(jax):
    mesh = mesh_of(jax, AUTO, (4,))
    claimed_replicated = jax.shard_map(ca.relu, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    with pytest.raises(ValueError, match="replication"):
        jax.jit(claimed_replicated).trace(normal(8))


def test_pmap(jax, jaxs_gated):
    def step(f):
        def body(x, w):
            return f(x, w), jax.lax.psum(jax.grad(loss_of(f), 1)(x, w), "i")

        return jax.pmap(body, "i", in_axes=(0, None), devices=jax.devices("cpu"))

    x, w = normal((4, 2, 4, 4)), normal(4, seed=1)
    assert_agree(jax, step(gated)(x, w), step(jaxs_gated)(x, w))


@every_kind
@pytest.mark.parametrize(
    ("shape", "x_spec", "w_shape", "w_spec", "shards"),
    [
        ((4,), ("i",), (12,), (), ["2,12", "12"]),
        ((4,), (None, "i"), (12,), ("i",), ["8,3", "3"]),
        ((2, 2), ("i", "j"), (8, 1), ("i",), ["4,6", "4,1"]),
        ((2, 2), (("i", "j"),), (), (), ["2,12", ""]),
        ((2, 2), ("i",), (12,), ("j",), ["4,6", "6"]),
    ],
)
def test_under_jit_each_device_runs_its_shard(jax, kinds, shape, x_spec, w_shape, w_spec, shards):
    mesh = mesh_of(jax, kinds, shape)
    x, w = put(jax, mesh, normal((8, 12)), *x_spec), put(jax, mesh, normal(w_shape), *w_spec)
    ours, theirs = ca.fuse(lambda x, w: ca.silu(x * w)), lambda x, w: jax.nn.silu(x * w)
    forward = jax.jit(ours).lower(x, w).compile()
    assert_agree(jax, forward(x, w), jax.jit(theirs)(x, w))
    assert kernel_operands(forward) == [shards]
    assert not gathers(forward)

    def gradient(f):
        with jax.set_mesh(mesh):
            return jax.jit(jax.grad(lambda *a: (f(*a) ** 2).sum(), (0, 1))).lower(x, w).compile()

    backward, want = gradient(ours), gradient(theirs)
    assert_agree(jax, backward(x, w), want(x, w))
    assert {operands[0] for operands in kernel_operands(backward)} == {shards[0]}
    # JAX itself gathers the gradient of an operand whose type is less sharded than the result's.
    assert not gathers(backward) or (kinds is not AUTO and gathers(want))


@both_kinds
def test_a_broadcast_operand_is_not_expanded_in_memory(jax, kinds):
    mesh = mesh_of(jax, kinds)
    x = jax.ShapeDtypeStruct((4096, 4096), "f4", sharding=jax.NamedSharding(mesh, jax.P("i", "j")))
    w = jax.ShapeDtypeStruct((4096,), "f4", sharding=jax.NamedSharding(mesh, jax.P()))
    compiled = jax.jit(lambda x, w: ca.prelu(x, w + 1)).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 4 * 4096


@every_kind
def test_transforms_under_sharded_jit(jax, jaxs_gated, kinds):
    mesh = mesh_of(jax, kinds)
    x, w = put(jax, mesh, normal((8, 4, 4)), ("i", "j")), put(jax, mesh, normal(4, seed=1))

    def everything(f, backward):
        gradient = jax.grad(loss_of(f), 1)
        return lambda x, w: {
            "jvp": jax.jvp(f, (x, w), (x + 1, w - 1)),
            "second order": jax.grad(lambda x: (gradient(x, w) * w).sum())(x),
            "per-sample": jax.vmap(gradient, (0, None))(x[:, None], w),
            "backward": backward((x, -x), x, w),
        }

    ours = everything(gated, lambda dy, x, w: gated.backward(dy, x, w, wrt=("x", "w")))
    theirs = everything(jaxs_gated, lambda dy, x, w: jax.vjp(jaxs_gated, x, w)[1](dy))
    with jax.set_mesh(mesh):
        compiled = jax.jit(ours).lower(x, w).compile()
        assert_agree(jax, compiled(x, w), jax.jit(theirs)(x, w))
    assert not gathers(compiled)


@both_kinds
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_packed_array_may_be_sharded_along_its_halves(jax, kinds, interleaved):
    mesh, ours = mesh_of(jax, kinds), ca.packed(ca.swiglu, interleaved)
    x = put(jax, mesh, normal((4, 8)), "i", "j")
    gate, up = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(4), slice(4, 8))

    @jax.jit
    def theirs(x):
        y, pull = jax.vjp(lambda x: jax.nn.silu(x[:, gate]) * x[:, up], x)
        return y, *pull(y)

    with jax.set_mesh(mesh):
        assert_agree(jax, jax.jit(lambda x: (y := ours(x), ours.backward(y, x)))(x), theirs(x))


def test_operands_whose_shardings_conflict_are_treated_as_by_jax(jax):
    def operands(kinds):
        mesh = mesh_of(jax, kinds, (4,))
        return put(jax, mesh, normal((8, 8)), "i"), put(
            jax, mesh, normal((8, 8), seed=1), None, "i"
        )

    a, b = operands(AUTO)
    compiled = jax.jit(ca.swiglu).lower(a, b).compile()
    np.testing.assert_allclose(compiled(a, b), jax.nn.silu(a) * b, rtol=1e-9)
    assert kernel_operands(compiled) in ([["2,8", "2,8"]], [["8,2", "8,2"]])
    assert not gathers(compiled)
    with pytest.raises(Exception, match="operands are those of swiglu"):
        ca.swiglu(*operands(EXPLICIT))


@both_kinds
@pytest.mark.parametrize("shape", [(2, 2), (1, 1)])
@pytest.mark.parametrize("context", ["none", "set_mesh", "disable_jit"])
def test_an_eager_call_keeps_the_sharding(jax, jaxs_gated, kinds, shape, context):
    mesh = mesh_of(jax, kinds, shape)
    x, w = put(jax, mesh, normal((8, 4, 4)), "i", None, "j"), put(jax, mesh, normal(4, seed=1))
    enter = {"set_mesh": lambda: jax.set_mesh(mesh), "disable_jit": jax.disable_jit}
    with enter.get(context, contextlib.nullcontext)():
        found = gated(x, w), gated.backward((x, x), x, w, wrt=("x", "w"))
        pulled = jax.vjp(gated, x, w)[1]((x, x))
    with jax.set_mesh(mesh):
        y, pull = jax.vjp(jaxs_gated, x, w)
        assert_agree(jax, (found, pulled), ((y, pull((x, x))), pull((x, x))))


def test_eager_calls_are_compiled_once_for_each_set_of_numbers(jax, caplog):
    x = put(jax, mesh_of(jax, AUTO, (4,)), np.ones(8, "f4"), "i")
    scaled = ca.fuse(lambda x, factor: x * factor)
    with jax.log_compiles():
        signs = [np.signbit(scaled(x, factor)).all() for factor in (0.0, -0.0, 0.0, -0.0)]
    assert signs == [False, True, False, True]
    assert caplog.text.count("Compiling jit(cudnn_act)") == 2


@both_kinds
def test_a_layer_takes_sharded_weights_and_inputs(jax, kinds):
    mesh, slope = mesh_of(jax, kinds, (4,)), normal(4, seed=1)
    layer, host = ca.Layer("PReLU", slope=put(jax, mesh, slope, "i")), normal((8, 4))
    x, want = put(jax, mesh, host, "i"), np.where(host > 0, host, host * slope)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    for function in jax.jit(mapped), jax.jit(layer), layer:
        assert_same_bits(np.asarray(y := function(x)), want)
        assert y.sharding.is_equivalent_to(x.sharding, 2)
    assert_same_bits(np.asarray(jax.jit(layer)(host)), want)


def test_a_result_that_is_not_committed_to_its_device_can_meet_a_sharded_array(jax):
    x = put(jax, mesh_of(jax, AUTO, (4,)), normal((8, 4)), "i")
    with jax.default_device(jax.devices("cpu")[1]):
        w = jax.numpy.array(normal(4, seed=1))
    assert ca.sigmoid(w).devices() == w.devices()
    assert_agree(jax, x * ca.sigmoid(w), x * jax.nn.sigmoid(w))


def test_shards_may_be_uneven_empty_or_of_any_dtype(jax):
    mesh = mesh_of(jax, AUTO, (4,))
    x = put(jax, mesh, host := np.arange(-2.0, 6.0), "i")
    choose = ca.fuse(lambda c, x: (ca.where(c, x, 0.0), ca.quantize(x, 1.0, dtype="float8_e5m2")))

    @jax.jit
    def function(x):
        uneven = jax.lax.with_sharding_constraint(x[:5], jax.NamedSharding(mesh, jax.P("i")))
        return choose(uneven > 0, uneven), ca.relu(x[:0]), ca.relu(x[0])

    (chosen, narrow), empty, single = function(x)
    assert_same_bits(np.asarray(chosen), np.maximum(host[:5], 0))
    assert (narrow.dtype, narrow.tolist()) == ("float8_e5m2", host[:5].tolist())
    assert (empty.shape, single.tolist()) == ((0,), 0)


def test_each_call_of_a_program_keeps_its_own_callback(jax):
    x = put(jax, mesh_of(jax, AUTO, (4,)), helpers.normal(8), "i")

    def chain(nn):
        def function(x):
            x = jax.pure_callback(np.negative, x, nn.elu(x, 2.0))
            return jax.lax.fori_loop(0, 2, lambda _, x: nn.silu(nn.elu(x, 3.0)), nn.elu(x, 2.0))

        return jax.jit(function)(x)

    np.testing.assert_allclose(chain(ca), chain(jax.nn), rtol=1e-5)


def test_the_older_partitioner_also_runs_shards(jax):
    if "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("this JAX has only the newer partitioner")
    x, w = put(jax, mesh_of(jax, AUTO), normal((8, 4)), "i", "j"), normal(4, seed=1)
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        compiled = jax.jit(ca.swiglu).lower(w, x).compile()
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    np.testing.assert_allclose(compiled(w, x), jax.nn.silu(w) * x, rtol=1e-9)
    assert kernel_operands(compiled) == [["2", "4,2"]]


def test_what_needs_one_address_refuses_a_sharded_array(jax):
    x = put(jax, mesh_of(jax, AUTO, (4,)), normal(8), "i")
    for call in lambda: ca.relu(x, out=normal(8)), lambda: ca.relu.bind(x, out=normal(8)):
        with pytest.raises(ValueError, match="cannot be used with JAX tracers or sharded arrays"):
            call()


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_shards_call_the_handler_that_jaxs_own_callback_does(jax, platform):
    from cudnn_act.frameworks.jax.lowering import HANDLERS

    lowered = jax.jit(ca.relu).trace(normal(8)).lower(lowering_platforms=(platform,))
    assert f"@{HANDLERS[platform]}(" in lowered.as_text()


@pytest.mark.gpu
@pytest.mark.multi_gpu
def test_two_gpus_each_run_their_shard(jax, jax_gpu, jaxs_gated):
    mesh = jax.sharding.Mesh(jax.devices("cuda")[:2], ("i",))
    x, w = put(jax, mesh, normal((8, 4, 4)), "i"), put(jax, mesh, normal(4, seed=1))
    ours, theirs = (jax.jit(jax.value_and_grad(loss_of(f), (0, 1))) for f in (gated, jaxs_gated))
    compiled = ours.lower(x, w).compile()
    assert_agree(jax, compiled(x, w), theirs(x, w))
    assert not gathers(compiled)
