"""Ordering, lifetimes, devices and graph capture.

On the simulated device work waits until it is needed. On hardware `delay` holds a stream up.
"""

import copy
import gc
import threading
import types
import weakref

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import block, normal, python

pytestmark = pytest.mark.assumption

X = np.float32([-1, 0.5, 2, 3] * 64)
SPIN = r"""extern "C" __global__ void spin() {
    for (long long start = clock64(); clock64() - start < 300000000;) {}
}"""


@pytest.fixture
def delay(cuda, request):
    """Keeps the current stream busy for about 0.2 s, once everything is compiled and loaded."""
    for backend in {"cuda", "cudnn"} & {*ca.available_backends()}:
        cuda.get(ca.relu(cuda.put(X), backend=backend))
    cuda.get(double(cuda.put(X)))
    if request.config.simulating:
        return lambda: double(cuda.put(X))
    spin = cuda.cupy.RawKernel(SPIN, "spin")
    spin.compile()
    return lambda: spin((1,), (1,), ())


@ca.fuse
def double(x):
    return 2 * x


def side_stream(cuda):
    return cuda.cupy.cuda.Stream(non_blocking=True)


def read(cuda, array, stream):
    with stream:
        return cuda.get(array)


def test_the_same_lines_run_on_any_device(rig):
    with ca.Stream() as s, ca.ActivationDescriptor("celu", alpha=2.0) as act:
        y = act.forward(rig.put(X), stream=None if rig.backend == "opencl" else s)
    np.testing.assert_allclose(rig.get(y), np.where(X > 0, X, 2 * np.expm1(X / 2)), rtol=1e-6)


def test_without_a_gpu_a_stream_is_synchronous():
    python("""
        import numpy as np, pytest, cudnn_act as ca
        with ca.Stream() as s, s:
            assert ca.relu(np.array([-1.0, 2.0]), stream=s).tolist() == [0, 2]
            s.wait(ca.Stream())
            s.synchronize()
        assert not hasattr(s, "__cuda_stream__") and not s.closed
        s.close()
        with pytest.raises(ca.ClosedError):
            ca.relu(np.ones(1), stream=s)
    """)


@pytest.mark.parametrize("consumer", [double, ca.relu], ids=["kernel", "cudnn"])
def test_a_call_on_another_stream_waits_for_the_current_one(cuda, delay, consumer):
    x, y, other = cuda.put(X), cuda.put(np.zeros_like(X)), side_stream(cuda)
    delay()
    double(x, out=y)
    z = consumer(y, stream=other)
    assert not cuda.cupy.cuda.get_current_stream().done, "the call waited on the host"
    np.testing.assert_array_equal(read(cuda, z, other), consumer(2 * X))


def test_a_dropped_input_is_not_reused_while_another_stream_reads_it(cuda, delay):
    other, zeros = side_stream(cuda), cuda.put(np.zeros_like(X))
    temporary = cuda.put(X)
    with other:
        delay()
    y = double(temporary, stream=other)
    del temporary
    for array in [double(zeros) for _ in range(8)]:
        cuda.get(array)
    np.testing.assert_array_equal(read(cuda, y, other), 2 * X)


def test_held_arrays_are_let_go_once_their_work_is_done(cuda):
    stream, y, device = ca.Stream(), cuda.put(X), cuda.cupy.cuda.Device()
    for finish in (stream.synchronize, lambda: (device.synchronize(), double(y))):
        x = cuda.put(X)
        _, watcher = double(x, stream=stream), weakref.ref(x)
        del x
        assert watcher() is not None
        finish()
        assert watcher() is None


def test_a_result_is_allocated_on_its_stream(cuda):
    other, x = side_stream(cuda), cuda.put(normal(77_777))
    address = double(x, stream=other).data.ptr
    assert cuda.cupy.empty_like(x).data.ptr != address
    with other:
        assert cuda.cupy.empty_like(x).data.ptr == address


def test_entering_and_leaving_order_a_stream_with_the_current_one(cuda, delay):
    x, y, z = (cuda.put(array) for array in (X, X * 0, X * 0))
    stream, outer = ca.Stream(), cuda.cupy.cuda.get_current_stream()
    for _ in range(2):
        delay()
        double(x, out=y)
        with stream:
            assert cuda.cupy.cuda.get_current_stream().ptr == stream.__cuda_stream__()[1]
            double(y, out=z)
            assert (cuda.get(z) == 4 * X).all()
            delay()
            double(z, out=y)
        assert cuda.cupy.cuda.get_current_stream() == outer
        assert (cuda.get(y) == 8 * X).all()


def test_a_stream_waits_for_another(cuda, delay):
    x, y, producer, consumer = cuda.put(X), cuda.put(X * 0), side_stream(cuda), ca.Stream()
    with producer:
        delay()
        double(x, out=y)
    consumer.wait(producer)
    z = double(y, stream=consumer)
    consumer.synchronize()
    np.testing.assert_array_equal(cuda.get(z), 4 * X)


@pytest.mark.parametrize(
    "spell",
    [
        lambda s: s,
        lambda s: s.ptr,
        lambda s: types.SimpleNamespace(__cuda_stream__=lambda: (0, s.ptr)),
        lambda s: types.SimpleNamespace(cuda_stream=s.ptr),
    ],
    ids=["cupy", "handle", "protocol", "attribute"],
)
def test_any_spelling_of_a_stream_is_borrowed(cuda, delay, spell):
    stream, x, y = side_stream(cuda), cuda.put(X), cuda.put(X * 0)
    with stream:
        delay()
    double(x, out=y, stream=spell(stream))
    assert not cuda.get(y).any()
    gc.collect()
    np.testing.assert_array_equal(read(cuda, y, stream), 2 * X)


def test_a_plan_takes_the_stream_of_the_call_then_of_bind_then_the_current(cuda, delay):
    x, bound, given, current = cuda.put(X), *(side_stream(cuda) for _ in range(3))
    for at_bind, at_call, used in (
        (bound, given, given),
        (bound, None, bound),
        (None, None, current),
    ):
        y = cuda.put(X * 0)
        plan = double.bind(x, out=y, stream=at_bind)
        with used:
            delay()
        with current:
            plan(at_call)
        assert not any(read(cuda, y, s).any() for s in (bound, given, current) if s is not used)
        np.testing.assert_array_equal(read(cuda, y, used), 2 * X)


@pytest.mark.rehearsed
def test_plans_and_calls_are_captured_in_a_graph(cuda):
    host = normal((2, 4, 8, 8)), normal(4, seed=1)
    (x, w), y, stream = map(cuda.put, host), cuda.put(host[0] * 0), side_stream(cuda)
    plans = [block.bind(x, w, w, x, out=y), ca.relu.bind(y, out=y)]
    double(y, out=y)
    cuda.cupy.cuda.Device().synchronize()
    stream.begin_capture()
    for plan in plans:
        plan(stream)
    double(y, out=y, stream=stream)
    graph = stream.end_capture()
    assert not read(cuda, y, stream).any()
    graph.launch(stream)
    expected = 2 * np.maximum(block(*host, host[1], host[0]), 0)
    np.testing.assert_array_equal(read(cuda, y, stream), expected)


def test_a_stream_block_forks_from_a_capture_and_joins_it(cuda):
    x, y, outer, inner = cuda.put(X), cuda.put(X * 0), side_stream(cuda), ca.Stream()
    plan = double.bind(x, out=y)
    with outer:
        outer.begin_capture()
        with inner:
            plan()
        graph = outer.end_capture()
        assert not cuda.get(y).any()
        graph.launch()
        np.testing.assert_array_equal(cuda.get(y), 2 * X)


@pytest.mark.parametrize("op", [double, ca.relu], ids=["kernel", "cudnn"])
def test_a_call_runs_on_the_arrays_device_whichever_is_current(two_gpus, op):
    cuda = two_gpus.cupy.cuda
    with cuda.Device(1):
        x = two_gpus.put(X)
    for y in op(x), op.bind(x)():
        assert (y.device.id, cuda.Device().id) == (1, 0)
        np.testing.assert_array_equal(two_gpus.get(y), op(X))


def test_a_stream_or_an_array_of_another_device_is_refused(two_gpus):
    with two_gpus.cupy.cuda.Device(1):
        x = two_gpus.put(X)
    stream = side_stream(two_gpus)
    for wrong in ca.Stream(), stream, stream.ptr:
        with pytest.raises(ValueError, match="belongs to GPU 0 but the arrays are on GPU 1"):
            double(x, stream=wrong)
    with pytest.raises(ValueError, match="gate is on GPU 1 but up is on GPU 0"):
        ca.glu(x, two_gpus.put(X))
    assert two_gpus.cupy.cuda.Device().id == 0


def test_a_closed_or_dropped_stream_is_recycled_and_its_work_still_runs(cuda):
    gc.collect()
    stream = ca.Stream()
    handle, y = stream.__cuda_stream__(), double(cuda.put(X), stream=stream)
    stream.close()
    stream.close()
    assert ca.Stream().__cuda_stream__() == handle
    again = ca.Stream()
    assert again.__cuda_stream__() == handle != ca.Stream().__cuda_stream__()
    again.synchronize()
    np.testing.assert_array_equal(cuda.get(y), 2 * X)


def test_a_closed_stream_refuses_everything(cuda):
    stream = ca.Stream()
    stream.close()
    assert stream.closed
    for use in (
        stream.synchronize,
        stream.__enter__,
        lambda: ca.Stream().wait(stream),
        lambda: double(cuda.put(X), stream=stream),
        lambda: double(X, stream=stream),
    ):
        with pytest.raises(ca.ClosedError, match="Stream is closed"):
            use()
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(ca.Stream())


def test_a_stream_is_current_for_one_thread_only(cuda):
    seen = []
    thread = threading.Thread(target=lambda: seen.append(cuda.cupy.cuda.get_current_stream().ptr))
    with ca.Stream():
        thread.start()
        thread.join()
    assert seen == [0]


def test_a_repeated_call_still_follows_the_stream_and_the_device(two_gpus, delay):
    cuda, other = two_gpus, side_stream(two_gpus)
    x, y, z = (cuda.put(X) for _ in range(3))
    for _ in range(4):
        double(x, out=z)
    delay()
    double(x, out=y)
    double(y, out=z, stream=other)
    np.testing.assert_array_equal(read(cuda, z, other), 4 * X)
    cuda.cupy.cuda.Device().synchronize()
    double(x, out=y)
    with cuda.cupy.cuda.Device(1):
        double(y, out=z)
    np.testing.assert_array_equal(cuda.get(z), 4 * X)
