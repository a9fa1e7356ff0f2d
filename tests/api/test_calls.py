"""Calling an op: arguments, `out`, backends, plans and explanations."""

import gc
import inspect
import pydoc
import sys
import weakref
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import cudnn_act as ca
from testkit.helpers import assert_same_bits, block, normal, python


def test_parameters_go_by_position_or_by_name_as_any_real_number():
    x = normal(9)
    expected = ca.selu(x, 2.0, 0.5)
    for alpha in (2, np.float16(2), np.int8(2), Fraction(2), ml_dtypes.bfloat16(2)):
        assert_same_bits(ca.selu(gamma=0.5, x=x, alpha=alpha), expected)


def test_help_and_inspect_see_the_real_signature():
    assert (
        str(inspect.signature(ca.celu)) == "(x, alpha=1.0, *, out=None, stream=None, backend=None)"
    )
    text = pydoc.render_doc(ca.celu, renderer=pydoc.plaintext)
    assert "celu(x, alpha=1.0, *, out=None" in text
    assert "Continuously differentiable ELU" in text


def test_a_list_is_a_host_float64_array_and_a_number_gives_a_number():
    np.testing.assert_array_equal(ca.relu([[-1, 2]]), [[0.0, 2.0]], strict=True)
    assert repr(ca.relu(-3)) == "np.float64(0.0)"


def test_unaligned_swapped_read_only_and_mapped_arrays_work(tmp_path):
    x = normal(1001)
    expected = ca.selu(x)
    packed = np.zeros(x.size, [("pad", "u1"), ("value", "f4")])["value"]
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view("f4")
    mapped = np.memmap(tmp_path / "x", "f4", "w+", shape=x.shape)
    for array in packed, shifted, mapped:
        array[:] = x
        assert_same_bits(ca.selu(array), expected)
        assert ca.selu(array, out=array) is array
        assert_same_bits(np.array(array), expected)
    assert_same_bits(ca.selu(x.astype(">f4")), expected)
    assert_same_bits(ca.selu(np.frombuffer(x.tobytes(), "f4")), expected)
    assert_same_bits(np.fromfile(tmp_path / "x", "f4"), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones(3, np.int32), r"int32 are not supported.*astype\('float32'\)"),
        (np.ones(3, np.complex64), r"x\.real"),
        *[(np.ones(3, np.longdouble), "astype")] * (np.longdouble().itemsize > 8),
        (np.ones(3, bool), r"bool array.*ca\.where"),
        (np.ma.ones(3), r"x\.filled"),
        ([1j], r"np\.asarray\(x\)\.real"),
        (["one"], "not supported"),
        ("one", "must be an array or a number"),
        (None, "must be an array or a number"),
        ({}, "must be an array or a real number, got dict"),
        (1j, "real number, got complex"),
    ],
)
def test_an_input_of_the_wrong_kind_is_refused_with_the_remedy(x, message):
    with pytest.raises(TypeError, match=message):
        ca.relu(x)


@pytest.mark.parametrize(
    ("op", "parameters", "error", "message"),
    [
        (ca.celu, {"alpha": 0}, ValueError, "celu: alpha must be finite and not 0, got 0"),
        (ca.celu, {"alpha": 1e-60}, ValueError, "1e-60, which is 0.0 in float32"),
        (ca.elu, {"alpha": 1e39}, ValueError, "which is inf in float32"),
        (ca.elu, {"alpha": 10**400}, ValueError, "too large"),
        (ca.selu, {"gamma": np.nan}, ValueError, "gamma must be finite, got nan"),
        (ca.softplus, {"beta": 0.0}, ValueError, "beta"),
        (ca.clipped_relu, {"ceiling": -1}, ValueError, "0 or more, got -1"),
        (ca.clipped_relu, {"ceiling": np.nan}, ValueError, "ceiling"),
        (ca.clip, {"min": np.nan}, ValueError, "min"),
        (ca.gelu, {"approximate": "fast"}, ValueError, "'none' or 'tanh', got 'fast'"),
        (ca.gelu, {"approximate": 1}, ValueError, "'none' or 'tanh'"),
        (ca.elu, {"alpha": "1"}, TypeError, "alpha must be a number, got '1'"),
        (ca.elu, {"alpha": True}, TypeError, "alpha must be a number"),
        (ca.elu, {"alpah": 1}, TypeError, r"elu\(x, alpha\).*alpah"),
        (ca.elu, {"x": 1}, TypeError, "multiple values"),
        (ca.prelu, {}, TypeError, "slope"),
        (ca.elu, {"backend": "gpu"}, ValueError, "backend must be None or one of"),
        (ca.elu, {"stream": "default"}, TypeError, "stream must be"),
    ],
)
@pytest.mark.parametrize("count", [0, 3])
def test_a_bad_parameter_is_refused_before_anything_is_written(
    rig, op, parameters, error, message, count
):
    x, out = rig.put(np.ones(count, "f4")), rig.put(np.full(count, 7, "f4"))
    with pytest.raises(error, match=message):
        op(x, out=out, **parameters)
    assert (rig.get(out) == 7).all()


def test_a_parameter_is_judged_in_the_precision_of_the_call():
    assert ca.celu(np.ones(1), 1e-60) == 1
    assert ca.clipped_relu(np.float32([9]), np.inf) == 9


@pytest.mark.parametrize(
    ("choose", "error", "message"),
    [
        (lambda a: (a[:4], a[1:5]), ValueError, "out overlaps x"),
        (lambda a: (a[1:5], a[:4]), ValueError, "out overlaps x"),
        (lambda a: (a, a[::-1]), ValueError, "out overlaps x"),
        (lambda a: (a[::2], a[:8]), ValueError, "out overlaps x"),
        (lambda a: (a.reshape(4, 4), a.reshape(4, 4).T), ValueError, "out overlaps x"),
        (lambda a: (a[:4], a[8:]), ValueError, r"shape \(8,\), but must have shape \(4,\)"),
    ],
)
def test_a_wrong_out_is_refused_before_anything_is_written(rig, choose, error, message):
    data = normal(16)
    array = rig.put(data)
    x, out = choose(array)
    with pytest.raises(error, match=message):
        ca.selu(x, out=out)
    assert_same_bits(rig.get(array), data)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((2, 3), "f8"), TypeError, "dtype float64, but must have dtype float32"),
        (np.zeros((2, 3), ">f4"), ValueError, "byte order"),
        (np.broadcast_to(np.float32(0), (2, 3)), ValueError, "read-only"),
        (as_strided(np.zeros(6, "f4"), (2, 3), (0, 4)), ValueError, "overlaps itself"),
        (as_strided(np.zeros(6, "f4"), (2, 3), (8, 4)), ValueError, "overlaps itself"),
        (as_strided(np.zeros(6, "f4"), (2, 3), (12, 2)), ValueError, "overlaps itself"),
        ([[0.0] * 3] * 2, TypeError, "out must be an array"),
        (0.0, TypeError, "out must be an array"),
    ],
)
def test_an_out_that_cannot_take_the_result_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        ca.relu(np.ones((2, 3), "f4"), out=out)
    assert not np.any(out)


def test_interleaved_arrays_do_not_overlap(rig):
    data = normal(40)
    array = rig.put(data)
    ca.thresholded_relu(array[::2], -99, out=array[1::2])
    assert_same_bits(rig.get(array), np.repeat(data[::2], 2))


def test_an_out_with_interleaved_axes_is_accepted():
    out = as_strided(np.zeros(8), (2, 3), (24, 16))
    assert ca.relu(np.arange(6.0).reshape(2, 3), out=out).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_an_overlap_is_judged_at_every_call():
    a = np.ones(8)
    ca.relu(a[:4], out=a[4:])
    with pytest.raises(ValueError, match="overlaps"):
        ca.relu(a[:4], out=a[3:7])


def test_a_broadcast_input_cannot_be_part_of_out():
    x = np.ones((3, 3))
    with pytest.raises(ValueError, match="out overlaps weights"):
        ca.scale_shift(x, x[0], out=x)


def test_no_call_moves_data_between_devices(accelerator):
    host = np.ones(3, "f4")
    there = accelerator.put(host)
    for call in (
        lambda: ca.glu(there, host),
        lambda: ca.glu(host, there),
        lambda: ca.relu(there, out=host),
        lambda: ca.relu.backward(host, there),
        lambda: ca.relu(there, backend="cpu"),
        lambda: ca.relu(host, backend=accelerator.backend),
    ):
        with pytest.raises(ValueError, match=r"on the host|'cpu' cannot reach"):
            call()


def test_a_backend_that_is_missing_says_what_to_install():
    python("""
        import sys, numpy as np, pytest, cudnn_act as ca
        sys.modules["cupy"] = sys.modules["cuda.pathfinder"] = None
        assert "cuda" not in ca.available_backends()
        with pytest.raises(ca.BackendUnavailableError, match=r"install.*cu12"):
            ca.celu(np.ones(1), backend="cuda")
        assert "__global__" in ca.celu.explain(np.ones(1), backend="cuda").source
    """)


def test_importing_loads_no_optional_library_nor_llvm():
    python("""
        import sys, cudnn_act
        heavy = {"cupy", "cuda.bindings", "torch", "jax", "onnx", "pyopencl", "dask", "llvmlite"}
        assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
    """)


def test_binding_leaves_out_alone_and_a_plan_reads_current_contents(rig):
    x, out = rig.put(np.float32([1, 2, 3])), rig.put(np.float32([7, 7, 7]))
    plan = ca.thresholded_relu.bind(x, 2.5, out=out)
    assert rig.get(out).tolist() == [7, 7, 7]
    assert plan() is out
    assert rig.get(out).tolist() == [0, 0, 3]
    ca.identity(rig.put(np.float32([4, 0, 5])), out=x)
    assert rig.get(plan()).tolist() == [4, 0, 5]


def test_a_plan_without_out_allocates_one_once(rig):
    plan = ca.relu.bind(rig.put(np.float32([-1, 2])))
    assert plan() is plan()
    assert rig.get(plan()).tolist() == [0, 2]
    assert ca.relu.bind(rig.put(np.float32([])))().shape == (0,)


def test_a_plan_keeps_its_arrays_alive():
    x = np.array([-1.0, 2.0])
    plan, watcher = ca.relu.bind(x), weakref.ref(x)
    del x
    gc.collect()
    assert plan().tolist() == [0, 2]
    del plan
    assert watcher() is None


def test_a_plan_on_an_array_that_had_to_be_converted_is_refused():
    with pytest.raises(ValueError, match="would not see later changes"):
        ca.relu.bind(np.ones(3, ">f4"))


def test_binding_checks_what_a_call_checks():
    a = np.ones(4)
    with pytest.raises(ValueError, match="alpha"):
        ca.celu.bind(a, 0)
    with pytest.raises(ValueError, match="overlaps"):
        ca.celu.bind(a[1:], out=a[:3])


def test_an_explanation_runs_nothing_and_counts_bytes_and_flops():
    x, w, out = np.ones((2, 4, 5), "f2"), np.ones(4, "f4"), np.zeros((2, 4, 5), "f2")
    report = block.explain(x, w, w, x, out=out)
    assert not out.any()
    assert (report.backend, report.bytes) == ("cpu", 3 * 40 * 2 + 2 * 16)
    assert ca.scale_shift.explain(x, w, w).flops == 2 * 40 < report.flops
    assert "llvm.fma" in report.source
    assert all(part in str(report) for part in (report.reason, report.source, "272"))
    with pytest.raises(ValueError, match="alpha"):
        ca.celu.explain(x, 0)


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.0, TypeError), (True, TypeError)])
def test_a_bad_thread_count_is_refused(n, error):
    before = ca.get_num_threads()
    with pytest.raises(error, match="threads"):
        ca.set_num_threads(n)
    assert ca.get_num_threads() == before


def test_the_thread_count_follows_the_environment_and_the_affinity():
    show = "import cudnn_act; print(cudnn_act.get_num_threads())"
    assert python(show, OMP_NUM_THREADS="5,2").stdout == "5\n"
    if sys.platform == "linux":
        pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        assert python(pin + show, OMP_NUM_THREADS="many").stdout == "1\n"
