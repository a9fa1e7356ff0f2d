"""Descriptors on every device, the choice of cuDNN, and `cudnn_act.compat`."""

import concurrent.futures
import ctypes
import gc
from ctypes import c_double, c_int, c_void_p

import ml_dtypes
import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act import compat
from testkit import oracle
from testkit.helpers import assert_same_bits, normal

pytestmark = pytest.mark.assumption

#: Floats hold these coefficients exactly. cuDNN does not promise to keep a double's other bits.
NATIVE = {"relu": (), "clipped_relu": (1.5,), "tanh": (), "sigmoid": (), "elu": (0.75,)}
X = normal((3, 5, 7))


def assert_close(got, want):
    eps = float(np.finfo(want.dtype).eps)
    np.testing.assert_allclose(got, want, rtol=16 * eps, atol=16 * eps, strict=True)


@pytest.mark.parametrize("mode", ca.ActivationMode)
def test_a_descriptor_is_its_op(mode):
    op = getattr(ca, mode)
    with ca.ActivationDescriptor(mode) as act:
        assert act.is_native == (mode in {*NATIVE, "identity"})
        assert act.is_native or act.handle is None
        assert_same_bits(act(X), op(X))
        assert_same_bits(act.backward(X, X, act(X)), op.backward(X, X))


@pytest.mark.parametrize("name", ["thresholded_relu", "ThresholdedReLU", "THRESHOLDED_RELU"])
def test_a_mode_is_named_in_any_case(name):
    act = ca.ActivationDescriptor(name, 2.0)
    assert act.mode is ca.ActivationMode.THRESHOLDED_RELU
    assert repr(act) == "<ca.ActivationDescriptor thresholded_relu, alpha=2.0>"


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (("rellu",), {}, ValueError, "no activation mode 'rellu'; choose from identity, relu"),
        ((1.0,), {}, TypeError, "mode must be"),
        (("celu", 0), {}, ValueError, "alpha"),
        (("relu", 1.0), {}, TypeError, "too many"),
        (("CUDNN_ACTIVATION_GELU",), {}, ValueError, r"none of the cuDNN modes.*_RELU \(1\)"),
        ((6,), {}, ValueError, "pass 'swish' for a generated kernel"),
        ((True,), {}, TypeError, "mode must be"),
        (("celu",), {"coef": 1}, TypeError, "coef is for cuDNN's modes"),
        (("elu", 1.0), {"coef": 1}, TypeError, "only one of the two"),
        ((3,), {"coef": -1}, ValueError, "ceiling"),
        (("elu",), {"ceiling": 1}, TypeError, "ceiling"),
        (("elu", np.ones(1)), {}, TypeError, "must be a number"),
        (("relu",), {"propagate_nan": "no"}, TypeError, "propagate_nan"),
    ],
)
def test_a_bad_descriptor_is_refused_at_once(args, options, error, message):
    with pytest.raises(error, match=message):
        ca.ActivationDescriptor(*args, **options)


@pytest.mark.parametrize(
    ("number", "name"),
    list(enumerate(["sigmoid", "relu", "tanh", "clipped_relu", "elu", "identity"])),
)
def test_a_native_mode_has_cudnns_name_integer_and_coef(number, name):
    want = {"clipped_relu": {"ceiling": 0.5}, "elu": {"alpha": 0.5}}.get(name, {})
    for spelling in number, np.int32(number), f"CUDNN_ACTIVATION_{name.upper()}":
        act = ca.ActivationDescriptor(spelling, coef=0.5)
        assert (act.mode, act.parameters, act.coef) == (name, want, 0.5 * bool(want))
        assert_same_bits(act(X), getattr(ca, name)(X, **want))


def test_parameters_are_read_only():
    act = ca.ActivationDescriptor("clipped_relu", propagate_nan=False)
    layer = ca.Layer("PReLU", slope=[0.5])
    assert (act.ceiling, act.parameters, act.propagate_nan) == (6.0, {"ceiling": 6.0}, False)
    assert repr(act) == "<ca.ActivationDescriptor clipped_relu, ceiling=6.0, propagate_nan=False>"
    for name in "ceiling", "coef", "mode", "parameters", "propagate_nan":
        with pytest.raises(AttributeError):
            setattr(act, name, 1.0)
    with pytest.raises(AttributeError, match="slope is read-only"):
        layer.slope = 1.0
    with pytest.raises(TypeError):
        act.parameters["ceiling"] = 1.0
    with pytest.raises(ValueError, match="read-only"):
        layer.parameters["slope"][0] = 1.0
    assert (act(np.array([9.0])), layer(np.array([[-2.0]]))) == (6, -1)


@pytest.mark.parametrize(
    ("make", "op", "rest"),
    [
        (lambda: ca.ActivationDescriptor("elu", 0.5), ca.elu, (0.5,)),
        (lambda: ca.ActivationDescriptor("celu", 0.5), ca.celu, (0.5,)),
        (lambda: ca.Layer("PReLU", slope=X[0, :, 0]), ca.prelu, (X[0, :, 0],)),
    ],
)
def test_a_plan_goes_on_after_its_descriptor_or_layer_is_closed(rig, make, op, rest):
    x = rig.put(X)
    with make() as fixed:
        plan = fixed.bind(x)
        assert fixed.explain(x).bytes == op.explain(X, *rest).bytes
    for use in fixed.bind, fixed.explain:
        with pytest.raises(ca.ClosedError):
            use(x)
    del fixed
    gc.collect()
    assert_close(rig.get(plan()), op(X, *rest))


def test_a_descriptor_can_be_passed_to_libcudnn_and_given_away(libcudnn):
    act, fields = ca.ActivationDescriptor("elu", 0.25), (c_int(), c_int(), c_double())
    raw = ctypes.CDLL(libcudnn.dll._name)  # as a user has it, without argument types
    assert raw.cudnnGetActivationDescriptor(act, *map(ctypes.byref, fields)) == 0
    assert [field.value for field in fields] == [4, 1, 0.25]
    own = act.handle
    assert (act.detach(), act.closed) == (own, True)
    with pytest.raises(ca.ClosedError):
        act.detach()
    del act
    gc.collect()
    ca.ActivationDescriptor("relu")  # would take over a freed handle's memory
    assert raw.cudnnGetActivationDescriptor(c_void_p(own), *map(ctypes.byref, fields)) == 0
    assert [field.value for field in fields] == [4, 1, 0.25]
    assert raw.cudnnDestroyActivationDescriptor(c_void_p(own)) == 0


def test_a_fallback_mode_has_no_handle_to_give():
    act = ca.ActivationDescriptor("selu")
    with pytest.raises(ValueError, match="no cuDNN handle"):
        act.detach()
    assert not act.closed


@pytest.mark.parametrize("mode", ["relu", "selu"])
def test_use_after_close_raises_and_writes_nothing(mode):
    out = np.zeros_like(X)
    with ca.ActivationDescriptor(mode) as act:
        pass
    for use in act.__enter__, lambda: act.handle, lambda: act(X, out), lambda: act.backward(X, X):
        with pytest.raises(ca.ClosedError, match="ActivationDescriptor is closed"):
            use()
    assert not out.any()


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize("mode", ["relu", "clipped_relu"])
def test_not_propagating_maps_nan_to_zero_on_every_backend(rig, mode):
    x, act = np.float32([np.nan, -1, 2]), ca.ActivationDescriptor(mode, propagate_nan=False)
    assert rig.run(act, x).tolist() == [0, 0, 2]
    assert rig.run(act.backward, np.ones_like(x), x).tolist() == [0, 0, 1]
    assert np.isnan(rig.run(ca.ActivationDescriptor(mode), x)[0])
    if mode == "relu":  # cuDNN promises nothing about NaN in the other; the GPU report records it
        assert rig.get(act(rig.put(x))).tolist() == [0, 0, 2]
        assert np.isnan(rig.get(ca.ActivationDescriptor(mode)(rig.put(x)))[0])


@pytest.mark.parametrize("mode", NATIVE)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_cudnn_runs_the_native_modes_and_their_gradients(cuda, libcudnn, mode, dtype):
    op, parameters = getattr(ca, mode), NATIVE[mode]
    host, dy = X.astype(dtype).transpose(0, 2, 1), normal(X.shape, dtype, 1).transpose(0, 2, 1) / 4
    x, act = cuda.put(host), ca.ActivationDescriptor(mode, *parameters)
    assert op.explain(x, *parameters).backend == "cudnn"
    y, slope = act(x), op.backward(dy, host, *parameters)
    for result in y, op(x, *parameters), op.bind(x, *parameters)():
        assert_close(cuda.get(result), op(host, *parameters))
    assert_close(cuda.get(act.backward(cuda.put(dy), x, y, backend="cudnn")), slope)
    assert_close(cuda.run(op.backward, dy, host, *parameters, backend="cudnn"), slope)
    gradient = cuda.put(dy)
    assert_close(cuda.get(act.backward(gradient, x, y, out=gradient)), slope)
    assert_close(cuda.get(act.backward(cuda.put(dy), x, y, out=x)), slope)


def test_cudnn_runs_in_place_and_at_odd_offsets(cuda, libcudnn):
    host = normal(1003, np.float16)
    x = cuda.put(host)
    ca.relu(x[1:-1], out=x[1:-1], backend="cudnn")
    host[1:-1] = np.maximum(host[1:-1], 0)
    np.testing.assert_array_equal(cuda.get(x), host)


@pytest.mark.parametrize(
    ("op", "x", "reason"),
    [
        (ca.identity, X, "does not run identity through cuDNN"),
        (ca.swish, X, "does not run swish through cuDNN"),
        (ca.relu, X.astype(ml_dtypes.bfloat16), "float16"),
        (ca.relu, X[:, :4], "dense"),
        (ca.relu, X[::-1], "dense"),
    ],
)
def test_what_cudnn_cannot_take_goes_to_a_kernel_or_raises_if_it_is_named(
    cuda, libcudnn, op, x, reason
):
    report = op.explain(cuda.put(x))
    assert report.backend == "cuda"
    assert reason in report.reason
    assert_same_bits(cuda.get(op(cuda.put(x))), op(x))
    with pytest.raises(ValueError, match=reason):
        op(cuda.put(x), backend="cudnn")


def test_cudnn_gets_fewer_than_2_to_the_31_elements_and_never_none(cuda, libcudnn):
    memory = cuda.cupy.cuda.UnownedMemory(1 << 40, 1 << 34, None, 0)
    for count, backend in (2**31 - 1, "cudnn"), (2**31, "cuda"), (2**32 + 5, "cuda"):
        x = cuda.cupy.ndarray(count, "f2", cuda.cupy.cuda.MemoryPointer(memory, 0))
        assert ca.relu.explain(x).backend == backend
    assert cuda.run(ca.relu, X[:0], backend="cudnn").shape == (0, 5, 7)


@pytest.mark.simulated
def test_a_gradient_goes_to_cudnn_only_when_given_y(machine, libcudnn):
    from testkit.rigs import CudaRig

    act, x = ca.ActivationDescriptor("tanh"), CudaRig().put(X)
    y = act(x)
    act.backward(x, x), ca.tanh.backward(x, x), act.backward(x, x, y)
    names = [name for name, _, _ in machine.launches]
    assert names == ["cudnnActivationForward", "wide", "wide", "cudnnActivationBackward"]


@pytest.mark.parametrize(
    ("alpha", "want"), [(0.0, [0, 0, 1]), (-0.5, [-0.068, -0.303, 1]), (0.5, [0.068, 0.303, 1])]
)
def test_elus_gradient_for_any_sign_of_alpha(rig, alpha, want):
    x, dy = rig.put(np.float32([-2, -0.5, 1])), rig.put(np.ones(3, "f4"))
    act, usual = ca.ActivationDescriptor("elu", alpha), ca.ActivationDescriptor("elu")
    y = act(x)
    for _ in range(3):  # neither the plan nor the replay of another alpha may be taken
        usual.backward(dy, x, y)
        for got in (
            act.backward(dy, x, y),
            ca.elu.backward(dy, x, alpha),
            compat.activation_backward(x, y, dy, compat.CUDNN_ACTIVATION_ELU, alpha),
            *([act.backward(dy, None, y)] if alpha >= 0 else []),
        ):
            np.testing.assert_allclose(rig.get(got), want, atol=5e-4)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("alpha", [1.0, 0.5, 3.0, 1e-9, 1e-44, 1e5, -0.0])
def test_elus_gradient_where_its_result_rounds_to_zero_or_overflows(cuda, dtype, alpha):
    host, act = np.array([-4, -1e-7, -1e-20, -0.0, 0, 1], dtype), ca.ActivationDescriptor(4, alpha)
    x, dy = cuda.put(host), cuda.put(np.full(6, 0.5, dtype))
    want = 0.5 * np.where(host > 0, 1, alpha * np.exp(host.astype("f8")))
    got, info = cuda.get(act.backward(dy, x, act(x))), np.finfo(dtype)
    np.testing.assert_allclose(got, want, rtol=64 * info.eps, atol=info.smallest_subnormal)


@pytest.mark.parametrize(
    ("dtype", "alpha"), [("f4", 0), ("f8", -0.5), ("f4", 1e-44), ("f2", 1e-6), ("f2", 1e5)]
)
def test_naming_cudnn_for_an_elu_gradient_that_it_gets_wrong_is_an_error(
    cuda, libcudnn, dtype, alpha
):
    x, act = cuda.put(X.astype(dtype)), ca.ActivationDescriptor("elu", alpha)
    assert act.explain(x).backend == "cudnn"
    y, complaint = act(x, backend="cudnn"), "from the sign of the result.*use backend='cuda'"
    with pytest.raises(ValueError, match=complaint):
        act.backward(x, x, y, backend="cudnn")
    with pytest.raises(ValueError, match=complaint):
        ca.elu.backward(x, x, alpha, backend="cudnn")


@pytest.mark.simulated
@pytest.mark.parametrize("alpha", [1, 0.5, 0, -0.5])
def test_elus_gradient_goes_to_cudnn_only_for_an_alpha_of_one(machine, libcudnn, alpha):
    from testkit.rigs import CudaRig

    act, x = ca.ActivationDescriptor("elu", alpha), CudaRig().put(X)
    act.backward(x, x, act(x), blend=(2, 0))
    gradient = "cudnnActivationBackward" if alpha == 1 else "wide"
    assert [name for name, _, _ in machine.launches] == ["cudnnActivationForward", gradient]


@pytest.mark.simulated
def test_the_simulated_elu_has_the_flaws_of_cudnns(machine, libcudnn):
    from testkit.rigs import CudaRig

    rig, x = CudaRig(), np.float32([-1e-6, -1e-9, 0])
    assert 0.005 < abs(rig.run(ca.elu, x, backend="cudnn")[0] / -1e-6 - 1) < 0.05
    slopes = rig.run(ca.elu.backward, np.ones_like(x), x, 0.5, backend="cudnn")
    np.testing.assert_allclose(slopes, [0.5, 1, 1], rtol=1e-5)


def test_each_thread_has_a_cudnn_handle_of_its_own(cuda, libcudnn):
    from cudnn_act.backends.cudnn.resources import handle

    act, x = ca.ActivationDescriptor("relu"), cuda.put(X)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        y, theirs = pool.submit(lambda: (act(x), handle(0))).result()
        assert theirs != handle(0) == handle(0)
    np.testing.assert_array_equal(cuda.get(y), np.maximum(X, 0))


@pytest.mark.slow_on_opencl
@pytest.mark.parametrize("mode", [*NATIVE, "identity"])
def test_cupys_old_functions_work_again(rig, mode):
    constant, parameters = getattr(compat, f"CUDNN_ACTIVATION_{mode.upper()}"), NATIVE.get(mode, ())
    op, x, dy = getattr(ca, mode), rig.put(X), normal(X.shape, seed=1) / 4
    y = compat.activation_forward(x, constant, *parameters)
    assert_close(rig.get(y), op(X, *parameters))
    dx = compat.activation_backward(x, y, rig.put(dy), constant, *parameters)
    assert_close(rig.get(dx), op.backward(dy, X, *parameters))


def test_cupys_old_functions_hide_nan_and_refuse_an_unknown_mode():
    assert compat.activation_forward(np.array([np.nan]), compat.CUDNN_ACTIVATION_RELU) == 0
    with pytest.raises(ValueError, match="CUDNN_ACTIVATION_"):
        compat.activation_forward(X, 17)


def test_cupys_old_functions_name_the_argument_that_is_wrong():
    with pytest.raises(ValueError, match="CUDNN_ACTIVATION_"):
        compat.activation_backward(X, X, 1, X)
    with pytest.raises(TypeError, match="coef must be a number, got None"):
        compat.activation_forward(X, compat.CUDNN_ACTIVATION_ELU, None)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("mode", ["celu", "selu", "hardsigmoid", "thresholded_relu"])
def test_the_fallback_modes_run_in_place_in_every_dtype(cuda, mode, dtype):
    host = X.astype(dtype)
    x = cuda.put(host)
    assert ca.ActivationDescriptor(mode)(x, out=x) is x
    assert_same_bits(cuda.get(x), getattr(ca, mode)(host))


def test_onnxs_published_cases_for_the_fallback_modes(rig, need):
    ops = {"Celu": ca.celu, "HardSigmoid": ca.hardsigmoid, "Selu": ca.selu}
    ops["ThresholdedRelu"] = ca.thresholded_relu
    ran = 0
    for case in need("onnx.backend.test.loader").load_model_tests(kind="node"):
        nodes = case.model.graph.node if case.model else ()
        if len(nodes) == 1 and nodes[0].op_type in ops:
            (((x,), (y,)),) = case.data_sets
            got = rig.run(ops[nodes[0].op_type], x, **{a.name: a.f for a in nodes[0].attribute})
            rtol = max(case.rtol, float(ml_dtypes.finfo(y.dtype).eps))
            np.testing.assert_allclose(got.astype("f8"), y.astype("f8"), rtol, case.atol)
            ran += 1
    assert ran >= 10
