"""What only OpenCL has: queues, events, contexts, kinds of buffer and drivers.

The shared device tests run on it too. Each new kernel costs PoCL a third of a second, so these
tests make do with few.
"""

import contextlib
import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.opencl import backend, driver
from cudnn_act.devices import opencl
from testkit import oracle, rigs
from testkit.helpers import ROOT, assert_same_bits, block, normal, python

pytestmark = pytest.mark.opencl

X = normal(1003)
RELU = np.maximum(X, 0)


@pytest.fixture
def cl(need):
    need("pyopencl.array")
    return need("pyopencl")


@pytest.fixture
def device(cl):
    """A rig with a queue of its own, in the context that all tests share."""
    return rigs.OpenClRig(cl.CommandQueue(rigs.opencl_queue().context))


@pytest.fixture
def other(cl, device):
    return cl.CommandQueue(device.queue.context)


@pytest.fixture
def unordered(cl, device):
    properties = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
    return cl.CommandQueue(device.queue.context, properties=properties)


@pytest.fixture
def stranger(cl, device):
    """A rig in a new context."""
    return rigs.OpenClRig(cl.CommandQueue(cl.Context([device.queue.device])))


@pytest.fixture
def held_back(cl, device):
    """A block whose event completes when it is left, after unordered work has had time to run."""
    device.run(ca.relu, X)  # so that no build hides a missing order

    @contextlib.contextmanager
    def hold():
        gate = cl.UserEvent(device.queue.context)
        try:
            yield gate
            time.sleep(0.1)
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)

    return hold


@pytest.fixture
def builds(monkeypatch):
    """The source of each program that is built from now on."""
    sources, build = [], driver.build

    def spy(context, source, *options):
        sources.append(source)
        return build(context, source, *options)

    monkeypatch.setattr(driver, "build", spy)
    return sources


def copy_after(cl, queue, gate, target, source):
    return cl.enqueue_copy(queue, target.data, source.data, wait_for=[gate])


def test_the_result_is_a_pyopencl_array_on_the_queue_that_ran_it(device, other):
    x = device.put(X)
    assert ca.relu(x).queue == device.queue
    y = ca.relu(x, stream=other)
    assert y.queue == other
    assert_same_bits(y.get(), RELU)
    assert_same_bits(ca.relu(x[5:]).get(), RELU[5:])


def test_a_chain_on_an_out_of_order_queue_waits_for_its_input(cl, device, unordered, held_back):
    x, late = device.put(np.ones_like(X)).with_queue(unordered), device.put(X)
    with held_back() as gate:
        x.add_event(copy_after(cl, unordered, gate, x, late))
        z = ca.relu(ca.relu(x))
    assert_same_bits(z.get(), RELU)


def test_the_passes_of_a_gradient_follow_each_other_on_an_out_of_order_queue(
    cl, device, unordered, held_back
):
    a, b = np.round(normal((4, 5000))), normal((4, 1))
    dy, *inputs = (device.put(v).with_queue(unordered) for v in (np.zeros_like(a), a, b))
    options = {"wrt": ("a", "b")}
    ca.fma.backward(dy, *inputs, 1.0, **options)[1].finish()
    with held_back() as gate:
        dy.add_event(copy_after(cl, unordered, gate, dy, inputs[0]))
        _, db = ca.fma.backward(dy, *inputs, 1.0, **options)
    assert_same_bits(db.get(), (a * a).sum(1, keepdims=True))


def test_pyopencl_reads_a_result_from_another_queue_only_when_it_is_ready(
    cl, device, other, held_back
):
    x, y = device.put(X), device.put(np.zeros_like(X))
    with held_back() as gate:
        cl.enqueue_marker(other, wait_for=[gate])
        ca.relu(x, out=y, stream=other)
        host, arrived = y.get_async()
    arrived.wait()
    assert_same_bits(host, RELU)


def test_a_call_on_another_queue_waits_for_work_that_left_no_event(cl, device, other, held_back):
    x, late = device.put(np.ones_like(X)), device.put(X)
    with held_back() as gate:
        copy_after(cl, device.queue, gate, x, late)
        y = ca.relu(x, stream=other)
    assert_same_bits(y.get(), RELU)


def test_a_write_waits_for_an_earlier_read_on_another_queue(cl, device, other, held_back):
    x, ones = device.put(X), device.put(np.ones_like(X))
    with held_back() as gate:
        cl.enqueue_marker(other, wait_for=[gate])
        y = ca.relu(x, stream=other)
        ca.relu(ones, out=x)
    assert_same_bits(y.get(), RELU)
    assert (x.get() == 1).all()


def test_no_call_waits_on_the_host_however_much_is_queued(cl, device, held_back):
    x = device.put(np.ones_like(X))
    with ThreadPoolExecutor(1) as thread, held_back() as gate:
        x.add_event(cl.enqueue_copy(device.queue, x.data, X, wait_for=[gate], is_blocking=False))
        thread.submit(lambda: [ca.relu(x, out=x) for _ in range(50)]).result(timeout=20)
        pending = len(x.events)  # a failed assertion here would print x, and wait for the gate
    assert pending == 2  # the transfer's and the last launch's
    assert_same_bits(x.get(), RELU)


def test_pooled_memory_is_not_reused_while_another_queue_reads_it(cl, device, other, held_back):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(device.queue))
    x, y = cl.array.to_device(device.queue, X, allocator=pool), device.put(np.zeros_like(X))
    with held_back() as gate:
        cl.enqueue_marker(other, wait_for=[gate])
        ca.relu(x, out=y, stream=other)
        del x
        cl.array.to_device(device.queue, np.ones_like(X), allocator=pool)
    assert_same_bits(y.get(), RELU)
    ca.relu(y, out=y)
    assert pool.active_blocks == 0


def test_the_result_comes_from_the_first_arrays_pool(cl, device):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(device.queue))
    y = ca.relu(cl.array.to_device(device.queue, X, allocator=pool))
    assert pool.active_blocks == 1
    assert_same_bits(y.get(), RELU)


def test_host_memory_under_a_buffer_outlives_the_kernel(cl, device, held_back):
    host = X.copy()
    alive = weakref.ref(host)
    memory = cl.Buffer(device.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
    with held_back() as gate:
        cl.enqueue_marker(device.queue, wait_for=[gate])
        y = ca.relu(cl.array.Array(device.queue, X.shape, X.dtype, data=memory))
        del host, memory
        assert alive() is not None
    assert_same_bits(y.get(), RELU)


def test_shared_virtual_memory(cl, device):
    allocator = cl.tools.SVMAllocator(device.queue.context, alignment=64, queue=device.queue)
    x = cl.array.to_device(device.queue, X, allocator=allocator)
    assert_same_bits(ca.relu(x[3:]).get(), RELU[3:])
    with pytest.raises(ValueError, match="overlaps"):
        ca.relu(x[1:], out=x[:-1])


@pytest.mark.parametrize("part", [slice(3), slice(2, 5), slice(None, None, -3)], ids=str)
def test_a_layer_copies_weights_from_a_part_of_shared_virtual_memory(cl, device, part):
    allocator = cl.tools.SVMAllocator(device.queue.context, alignment=64, queue=device.queue)
    x, weights = normal((2, 3)), normal(8, seed=1)
    slope = cl.array.to_device(device.queue, weights, allocator=allocator)[part]
    assert_same_bits(ca.Layer("PReLU", slope=slope)(x), ca.prelu(x, weights[part]))


def test_a_sub_buffer_overlaps_its_parent_only_where_it_lies(cl, device):
    n = device.queue.device.mem_base_addr_align // 32
    host = normal(2 * n)
    x = device.put(host)
    upper = cl.array.Array(device.queue, n, np.float32, data=x.data.get_sub_region(4 * n, 4 * n))
    with pytest.raises(ValueError, match="overlaps"):
        ca.relu(x[1 : n + 1], out=upper)
    ca.relu(x[:n], out=upper)
    assert_same_bits(upper.get(), np.maximum(host[:n], 0))


def test_a_plan_runs_on_the_queue_it_is_given_and_binding_writes_nothing(
    cl, device, other, held_back
):
    x, y = device.put(X), device.put(np.ones_like(X))
    plan = ca.relu.bind(x, out=y)
    assert (y.get() == 1).all()
    with held_back() as gate:
        cl.enqueue_marker(other, wait_for=[gate])
        assert plan(other) is y
        assert y.events[-1].command_queue == other
    assert_same_bits(y.get(), RELU)


def test_threads_share_a_kernel_without_mixing_its_arguments(cl, device):
    def work(seed):
        rig = rigs.OpenClRig(cl.CommandQueue(device.queue.context))
        hosts = [normal(100, seed=100 * seed + n) for n in range(50)]
        for host, y in zip(hosts, [ca.relu(rig.put(host)) for host in hosts], strict=True):
            assert_same_bits(y.get(), np.maximum(host, 0))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def test_a_call_misses_no_event_while_another_reads_the_same_array(
    cl, device, unordered, held_back
):
    interruptions = []

    class Interrupting(cl.UserEvent):
        """Hashing it stands for a switch to a thread that makes a whole call."""

        def __hash__(self):
            if interruptions:
                interruptions.pop()()
            return id(self)

    x, late = device.put(np.ones_like(X)).with_queue(unordered), device.put(X)
    ca.abs(x).finish()
    x.finish()
    x.add_event(done := Interrupting(unordered.context))
    done.set_status(cl.command_execution_status.COMPLETE)
    with held_back() as gate:
        x.add_event(copy_after(cl, unordered, gate, x, late))
        interruptions.append(lambda: ca.abs(x))  # another kernel, so under another lock
        y = ca.relu(x)
    assert not interruptions
    assert_same_bits(y.get(), RELU)


def test_a_comparison_of_pyopencl_is_a_condition(device):
    x = device.put(X)
    assert_same_bits(ca.where(x > 0, x, 0.0).get(), RELU)


@pytest.mark.parametrize(
    "name", ["sin", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cos", "tan"))]
)
def test_a_huge_angle_does_not_disturb_its_neighbours(device, name):
    x = np.tile(np.float32([1e-30, 1e30, 1e-3, 1]), 8)
    exact = getattr(np, name)(x.astype(np.float64))
    np.testing.assert_allclose(device.run(getattr(ca, name), x), exact, rtol=5 * 2.0**-23)


def test_a_layer_uploads_its_weights_once_and_they_do_not_order_two_queues(
    cl, device, other, held_back, monkeypatch
):
    from cudnn_act.arrays.opencl_arrays import LIBRARY

    uploads, upload = [], LIBRARY.upload
    monkeypatch.setattr(LIBRARY, "upload", lambda *args: uploads.append(args) or upload(*args))
    host, slope = normal((3, 5, 7)), normal(10, seed=1)
    layer = ca.Layer("PReLU", slope=device.put(slope)[::-2])
    first, second = device.put(host), device.put(host).with_queue(other)
    with ThreadPoolExecutor(1) as thread, held_back() as gate:
        cl.enqueue_marker(device.queue, wait_for=[gate])
        layer(first)
        result = thread.submit(layer(second).get).result(timeout=60)
    assert_same_bits(result, ca.prelu(host, slope[::-2]))
    assert len(uploads) == 1


def test_a_context_builds_once_for_all_sizes_offsets_numbers_and_queues(cl, stranger, builds):
    for size, offset, alpha in (1003, 0, 0.1), (7, 1, 0.2), (1, 5, 3.0), (512, 64, -1.0):
        x = stranger.put(X).with_queue(cl.CommandQueue(stranger.queue.context))
        part = slice(offset, offset + size)
        assert_same_bits(ca.leaky_relu(x[part], alpha).get(), ca.leaky_relu(X[part], alpha))
    assert len(builds) == 1
    assert builds[0] == ca.leaky_relu.explain(X, backend="opencl").source


def test_ranks_and_strides_share_one_source():
    views = normal((4, 9))[:, :5], normal(9)[::2], normal((3,) * 7)[(slice(0, 2),) * 7]
    assert len({ca.relu.explain(view, backend="opencl").source for view in views}) == 1


def test_a_context_that_no_cache_refers_to_is_released(cl, device):
    found = weakref.ref(opencl.context(cl.Context([device.queue.device])))
    gc.collect()
    assert found() is None


def test_the_vectors_and_the_order_that_a_gpu_gets(stranger, builds):
    context = opencl.context(stranger.queue.context)
    context.is_cpu = False
    x = oracle.sample(np.float16)[: 5 * 6 * 2183].reshape(5, 6, 2183)
    arrays = x, normal(6, seed=1), normal(6, np.float16, 2), normal(x.shape, np.float16, 3)
    assert_same_bits(stranger.run(block, *arrays), block(*arrays))
    for shape, kept, axes in ((3, 5, 701), (5, 1), (0, 2)), ((900, 7), (7,), 0):
        a = np.round(normal(shape))
        total = stranger.run(ca.fma.backward, a, a, normal(kept), 1.0, wrt="b")
        assert_same_bits(total, (a * a).sum(axes).reshape(kept))
    assert len(builds) == 3  # nothing came from the CPU tuning's cache


@pytest.mark.parametrize("shape", [(1 << 21, 1), (1 << 17, 16)], ids=["one total", "16 totals"])
def test_a_long_sum_is_accurate_and_repeats(device, shape):
    a, b = np.full(shape, 0.1, np.float32), np.ones(shape[1], np.float32)
    a += normal(shape) / 100
    dy, *inputs = map(device.put, (np.ones_like(a), a, b))
    first, again = (ca.fma.backward(dy, *inputs, 1.0, wrt=("a", "b"))[1].get() for _ in range(2))
    assert_same_bits(first, again)
    np.testing.assert_allclose(first, a.sum(0, np.float64), rtol=2.0**-22)


def test_an_infinite_term_gives_an_infinite_sum(device):
    a = np.ones((3, 2000), np.float32)
    a[0, 5], a[1, :2] = np.inf, (np.inf, -np.inf)
    arrays = np.ones_like(a), a, np.ones((3, 1), np.float32)
    _, total = device.run(ca.fma.backward, *arrays, 1.0, wrt=("a", "b"))
    np.testing.assert_array_equal(total.ravel(), [np.inf, np.nan, 2000])


def test_arrays_and_queues_of_two_contexts_are_refused(device, stranger):
    x, out = device.put(X), stranger.put(np.ones_like(X))
    with pytest.raises(ValueError, match=r"a is on OpenCL context .* but b is on OpenCL context"):
        ca.maximum(x, out)
    with pytest.raises(ValueError, match="out is on OpenCL context"):
        ca.relu(x, out=out)
    with pytest.raises(ValueError, match="the queue belongs to OpenCL context"):
        ca.relu(x, stream=stranger.queue)
    assert (out.get() == 1).all()


def test_arrays_without_a_queue_need_a_stream(device):
    x = device.put(X).with_queue(None)
    with pytest.raises(ValueError, match="pass stream=queue"):
        ca.relu(x)
    assert_same_bits(ca.relu(x, stream=device.queue).get(), RELU)


def test_a_stream_that_is_no_opencl_queue_is_refused(device):
    with pytest.raises(ValueError, match="0 is not an OpenCL queue"):
        ca.relu(device.put(X), stream=0)
    with pytest.raises(TypeError, match="got 'fast'"):
        ca.relu(device.put(X), stream="fast")


@pytest.mark.parametrize(
    ("window", "complaint"),
    [
        (("f4", (4,), (4,), 2), "offset 2 .* not aligned"),
        (("f4", (4,), (6,), 0), r"strides \(6,\) is not aligned"),
        (("f4", (17,), (4,), 0), "bytes 0 to 68 of a buffer of 64"),
        (("f4", (3,), (-4,), 4), "bytes -4 to 8 of a buffer of 64"),
        ((np.dtype("f4").newbyteorder(), (4,), (4,), 0), "other byte order"),
    ],
    ids=["offset", "stride", "too long", "too low", "byte order"],
)
def test_an_array_that_does_not_fit_its_buffer_is_refused(device, window, complaint):
    with pytest.raises(ValueError, match=complaint):
        ca.relu(device.window(device.buffer(np.zeros(64, np.uint8)), *window))


def test_the_access_flags_of_a_buffer_are_respected(cl, device):
    def array(flags):
        memory = cl.Buffer(device.queue.context, flags, X.nbytes)
        return cl.array.Array(device.queue, X.shape, X.dtype, data=memory)

    with pytest.raises(ValueError, match="read-only"):
        ca.relu(device.put(X), out=array(cl.mem_flags.READ_ONLY))
    with pytest.raises(ValueError, match="WRITE_ONLY"):
        ca.relu(array(cl.mem_flags.WRITE_ONLY))
    assert_same_bits(ca.relu(device.put(X), out=array(cl.mem_flags.WRITE_ONLY)).get(), RELU)


def test_float64_is_refused_on_a_device_without_it(stranger):
    context = opencl.context(stranger.queue.context)
    context.has_float64 = False
    single, double = stranger.put(X), stranger.put(X.astype(np.float64))
    for arrays in (double, double), (single, double):
        with pytest.raises(TypeError, match=r"has no float64 .* astype\('float32'\)"):
            ca.minimum(*arrays, out=arrays[0])
        assert (arrays[0].get() == X).all()


def test_a_device_without_float64_builds_the_other_kernels(device):
    source = ca.gelu.explain(normal(3, np.float16), backend="opencl").source
    driver.build(device.queue.context, f"#undef cl_khr_fp64\n#define double absent\n{source}")


def test_a_failed_build_is_an_error_with_the_drivers_log(stranger, monkeypatch):
    monkeypatch.setattr(backend, "print_module", lambda module: "#error out of registers")
    with pytest.raises(ca.Error, match=r"(?s)cannot build a kernel.*out of registers"):
        ca.relu(stranger.put(X))


@pytest.mark.parametrize(
    ("environment", "setup", "advice"),
    [
        ({}, "sys.modules['pyopencl'] = None", "[opencl] extra"),
        ({"OCL_ICD_VENDORS": str(ROOT / "examples")}, "", "no OpenCL driver offers a device"),
        ({"PYOPENCL_BUILD_OPTIONS": "-Dkernel=@"}, "", "cannot run a kernel"),
    ],
    ids=["no pyopencl", "no driver", "a driver that cannot build"],
)
def test_without_a_working_driver_the_backend_is_left_out_and_info_says_why(
    environment, setup, advice
):
    code = f"""
        import sys
        sys.modules["cupy"] = None  # slow to import, and beside the point
        {setup}
        import numpy as np, cudnn_act as ca
        from cudnn_act.cli import main
        assert "kernel void" in ca.gelu.explain(np.zeros(3), backend="opencl").source
        assert sys.modules.get("pyopencl") is None
        assert "opencl" not in ca.available_backends()
        main(["info"])
    """
    lines = python(code, **environment).stdout.splitlines()
    (line,) = (line for line in lines if line.split()[:2] == ["opencl", "unavailable:"])
    assert advice in line
    assert "install" in line


@pytest.mark.slow
def test_the_benchmark_covers_the_cpus_activations_and_its_peers_agree():
    from benchmarks import opencl as benchmark
    from benchmarks.workloads import WITH_PEERS

    rows = benchmark.run(size=5003, rounds=1)
    assert {row["name"] for row in rows} == set(WITH_PEERS)


@pytest.mark.slow
def test_offsets_past_four_gigabytes(cl, device):
    size = (1 << 32) + 64
    if device.queue.device.max_mem_alloc_size < size:
        pytest.skip("the device has no buffer that large")
    memory = cl.array.empty(device.queue, size, np.uint8)
    ends = device.window(memory, np.float32, (2, 16), (1 << 32, 4), 0)
    host = normal((2, 16))
    for row in range(2):
        ends[row].set(host[row])
    assert_same_bits(ca.relu(ends).get(), np.maximum(host, 0))
