"""Rules of the CUDA driver that one GPU in ordinary use does not show. The simulator keeps them."""

import concurrent.futures
import time
import weakref

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.cuda import backend as cuda_backend
from testkit.helpers import normal, python
from testkit.rigs import CudaRig
from tests.api.test_streams import X, double, read, side_stream

pytestmark = pytest.mark.simulated


@pytest.fixture
def rig(machine):
    return CudaRig()


def in_a_new_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_the_last_arrays_of_a_program_are_let_go_without_another_call(rig):
    side, x = side_stream(rig), rig.put(X)
    watcher = weakref.ref(x)
    double(x, out=x, stream=side)
    del x
    time.sleep(0.2)
    assert watcher() is not None, "its kernel has not run yet"
    side.synchronize()
    deadline = time.monotonic() + 60
    while watcher() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert watcher() is None


def test_a_stream_that_is_drawn_into_a_capture_holds_nothing(rig, machine):
    x, outer, side = rig.put(X), side_stream(rig), side_stream(rig)
    double(x, out=x)
    ca.Stream().synchronize(), machine.synchronize_all(), ca.Stream().synchronize()
    watcher = weakref.ref(view := x.view())
    with outer:
        outer.begin_capture()
        double(view, out=view, stream=side)
        outer.wait_event(side.record())
        graph = outer.end_capture()
    del view
    assert watcher() is None
    graph.launch(outer)
    np.testing.assert_array_equal(read(rig, x, outer), 4 * X)


def test_an_event_that_reports_an_error_is_not_waited_for_for_ever(rig, monkeypatch):
    stream, x = ca.Stream(), rig.put(X)
    watcher = weakref.ref(x)
    double(x, out=x, stream=stream)
    del x
    monkeypatch.setattr(rig.cupy.cuda.runtime, "eventQuery", lambda event: 719)
    stream.synchronize()
    assert watcher() is None


def test_calls_leave_another_threads_capture_alone(rig, machine):
    x, y, captured, side = rig.put(X), rig.put(X), side_stream(rig), side_stream(rig)
    double(x, out=y, stream=side)
    captured.begin_capture()
    try:
        mode = in_a_new_thread(lambda: (double(y, out=y, stream=side), machine.exchange_mode(0))[1])
    finally:
        captured.end_capture()
    assert mode == 0, "the thread was left in relaxed mode"
    np.testing.assert_array_equal(read(rig, y, side), 4 * X)


@pytest.mark.parametrize("op", [double, ca.relu], ids=["kernel", "cudnn"])
def test_a_program_that_uses_only_the_second_gpu_gets_no_context_on_the_first(rig, machine, op):
    with rig.cupy.cuda.Device(1):
        x, side, stream = rig.put(X), side_stream(rig), ca.Stream()
    machine.synchronize_all(), ca.Stream().synchronize()

    def program():
        machine.contexts.clear()
        results = [op(x), op(x, stream=side), op.bind(x)(), ca.Layer("PReLU", slope=[2.0])(x)]
        with stream:
            stream.wait(side)
        stream.synchronize()
        return results, set(machine.contexts), machine.device

    results, contexts, current = in_a_new_thread(program)
    assert (contexts, current) == ({1}, 0)
    np.testing.assert_array_equal(rig.get(results[0]), op(X))


def test_a_gpu_that_is_too_old_for_cudnn_gets_generated_kernels(
    rig, machine, libcudnn, monkeypatch
):
    monkeypatch.setattr(machine, "capabilities", [90, 70])
    monkeypatch.setattr(cuda_backend.nvrtc, "architecture", "sm_{}".format)  # CUDA 13 lacks sm_70
    with rig.cupy.cuda.Device(1):
        x = rig.put(normal((7, 1, 13)))
    assert "needs compute capability 7.5, and GPU 1 has 7.0" in ca.tanh.explain(x).reason
    np.testing.assert_array_equal(rig.get(ca.tanh(x)), ca.tanh(normal((7, 1, 13))))
    assert ca.tanh.explain(rig.put(X)).backend == "cudnn"
    machine.capabilities[0] = 61
    assert "cudnn" not in ca.available_backends()


def test_gpus_of_two_generations_share_the_disk_cache_but_no_kernel(rig, machine, monkeypatch):
    monkeypatch.setattr(machine, "capabilities", [90, 80])
    fused = ca.fuse(lambda x: x - 0.375)
    for device in (0, 1):
        with rig.cupy.cuda.Device(device):
            np.testing.assert_array_equal(rig.run(fused, X), X - 0.375)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("terms", [8, 32, 2048])  # the least of these make teams of two threads
def test_sums_do_not_depend_on_the_order_of_threads(
    rig, machine, monkeypatch, descending, axis, terms
):
    monkeypatch.setattr(machine, "descending", descending)
    x = np.round(normal((3, terms) if axis == 0 else (terms, 4)))
    w = np.ones(x.shape[axis], "f4")
    found = rig.run(ca.scale_shift.backward, x, x, w, w, axis, wrt=("weights", "bias"))
    np.testing.assert_array_equal(found, [(x * x).sum(1 - axis), x.sum(1 - axis)])


def test_the_last_blocks_of_a_grid_reach_past_2_to_the_32_elements(rig, machine, monkeypatch):
    monkeypatch.setattr(machine, "last_blocks", 600)
    x, data = rig.cupy.empty((1 << 32) + (1 << 21) + 5, "f2"), normal(1 << 20, "f2")
    ca.scale_shift(rig.put(data), 1.0, out=x[-data.size :])
    ca.scale_shift(x, 2.0, out=x)
    np.testing.assert_array_equal(rig.get(x[-data.size :]), 2 * data)
    del x
    rig.cupy.get_default_memory_pool().free_all_blocks()


def test_a_rocm_build_of_cupy_gets_advice_that_fits():
    python("""
        from testkit import simulator; simulator.install()
        import cupy, pytest, cudnn_act as ca
        x = cupy.empty(4)
        cupy.cuda.runtime.is_hip = True
        with pytest.raises(ca.BackendUnavailableError, match=r"built for ROCm.*\\[opencl\\]"):
            ca.relu(x)
        assert "cuda" not in ca.available_backends()
    """)
