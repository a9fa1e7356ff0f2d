"""Interrupts, restrictions, small stacks and huge kernels, each in a child process."""

import re
import sys

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.cpu import backend, jit
from cudnn_act.backends.cpu.kernel import frame, print_kernel
from testkit.helpers import block, python

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals or limits")


@linux
@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_real_interrupts_at_random_moments_of_compiles(count):
    done = python(
        f"""
        import gc, itertools, random, signal, sys, threading, time, numpy as np, cudnn_act as ca
        x, serial, armed = np.float32([1, 2, 3]), itertools.count(), False

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        def new_kernel():
            n = next(serial)
            assert ca.fuse(lambda x: x * 2 + n)(x).tolist() == [2 + n, 4 + n, 6 + n]

        def report(unraisable):  # Python drops an interrupt that strikes in any finalizer
            if unraisable.exc_type is not KeyboardInterrupt:
                sys.__unraisablehook__(unraisable)

        sys.unraisablehook = report
        signal.signal(signal.SIGALRM, interrupt)
        new_kernel()
        start = time.perf_counter()
        new_kernel()
        span, caught = min(time.perf_counter() - start, 0.02), 0
        random.seed(0)
        while caught < {count}:
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 1.2 * span))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    new_kernel()
                armed = False
            except KeyboardInterrupt:
                armed = False
                caught += 1
        new_kernel()
        other = threading.Thread(target=new_kernel)  # would wait for a lock that was left held
        other.start()
        other.join()
        assert gc.isenabled() and threading.stack_size() == 0
        """,
        timeout=1200,
    )
    assert done.stderr == ""


@linux
def test_ctrl_c_during_the_first_compile_ends_the_program_as_usual():
    done = python(
        """
        import os, signal, threading, numpy as np, cudnn_act as ca
        from cudnn_act.backends.cpu import jit
        signal.signal(signal.SIGINT, signal.default_int_handler)
        parse = jit.llvm().parse_assembly
        jit.llvm().parse_assembly = lambda *a: os.kill(os.getpid(), signal.SIGINT) or parse(*a)
        ca.gelu(np.ones(3))
        """,
        check=False,
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (-2, "KeyboardInterrupt")


@pytest.mark.parametrize("work", ["ca.gelu(large)", "ca.fuse(lambda x: ca.gelu(x) + n)(large[:9])"])
def test_exit_while_daemon_threads_are_calling(work):
    for _ in range(3):
        done = python(f"""
            import itertools, threading, numpy as np, cudnn_act as ca
            ca.set_num_threads(3)
            large, calls = np.ones(1 << 21, "f4"), threading.Semaphore(0)

            def keep_calling(first):
                for n in itertools.count(first, 3):
                    {work}
                    calls.release()

            for first in range(3):
                threading.Thread(target=keep_calling, args=[first], daemon=True).start()
            for _ in range(9):
                calls.acquire()
        """)
        assert done.stderr == ""


@pytest.mark.parametrize("used", [False, True])
def test_an_exit_handler_can_have_kernels_compiled(used):
    done = python(f"""
        import atexit, concurrent.futures, queue, threading, numpy as np, cudnn_act as ca
        asked, answers = threading.Event(), queue.Queue()
        serve = lambda: asked.wait() and answers.put(ca.softsign(np.float32(1)))
        threading.Thread(target=serve, daemon=True).start()
        atexit.register(lambda: asked.set() or print(answers.get(), ca.relu(np.float32(2))))
        if {used}:
            ca.sigmoid(np.ones(1 << 20))
    """)
    assert (done.stdout, done.stderr) == ("0.5 2.0\n", "")


@linux
@pytest.mark.parametrize("used", [False, True])
def test_a_ban_on_executable_memory_is_an_error(used):
    done = python(f"""
        import ctypes, numpy as np, pytest, cudnn_act as ca
        x = np.float32([-1, 2])
        if {used}:
            plan = ca.relu.bind(x)
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):  # PR_SET_MDWE
            print("unsupported")
            raise SystemExit
        with pytest.raises(ca.BackendUnavailableError, match="MemoryDenyWriteExecute"):
            ca.selu(x)
        if {used}:
            assert plan().tolist() == [0, 2]
        else:
            assert "cpu" not in ca.available_backends()
    """)
    if done.stdout:
        pytest.skip("needs Linux 6.3")


ON_A_SMALL_STACK = """
import concurrent.futures, threading, numpy as np, cudnn_act as ca
ca.set_num_threads(2)

def on_a_small_stack(function):
    threading.stack_size(128 << 10)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
"""


def test_64_strided_arrays_on_a_small_stack():
    names = ", ".join(f"x{n}" for n in range(64))
    python(f"""{ON_A_SMALL_STACK}
total = ca.fuse(lambda {names}: sum([{names}]))
memory = np.random.default_rng(0).integers(0, 100, (64, 300, 600)).astype("f8")
arrays = memory[:, :, ::2]
for got in on_a_small_stack(lambda: [total(*arrays) for _ in range(4)]):
    assert (got == arrays.sum(0)).all()
""")


@pytest.mark.parametrize("steps", [1500, pytest.param(9000, marks=pytest.mark.slow)])
def test_a_long_gradient_on_a_small_stack(steps):
    python(f"""{ON_A_SMALL_STACK}
@ca.fuse
def power(x):
    y = x
    for _ in range({steps}):
        y = y * x
    return y

x = np.tile(np.float32([1, -1, 0]), 30_000)
got = on_a_small_stack(lambda: power.backward(np.ones_like(x), x))
assert (got == abs(x) * ({steps} + 1)).all()
""")


@linux
def test_nvrtc_needs_little_memory_for_64_broadcast_arrays_of_rank_8(need):
    need("cuda.bindings.nvrtc")
    names = ", ".join(f"x{n}" for n in range(64))
    done = python(f"""
        import re, numpy as np, cudnn_act as ca
        from cudnn_act.backends.cuda import nvrtc
        shapes = [[4 if 37 * n + 1 >> axis & 1 else 1 for axis in range(8)] for n in range(64)]
        arrays = [np.ones(shape, "f2") for shape in shapes]
        total = ca.fuse(lambda {names}: sum([{names}]))
        source = total.explain(*arrays, backend="cuda").source
        assert "RANK = 8," in source
        nvrtc.compile_source(source, "sm_90")
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """)
    assert int(done.stdout) < 300 << 10  # unrolled, it takes 690 MiB and most of a minute


def test_the_estimate_of_a_kernels_stack_covers_the_real_frame(monkeypatch):
    if not jit.host().is_x86 or jit.host().is_windows:
        pytest.skip("reads the prologues of x86-64 Linux")

    def chain(x, steps):
        y = x
        for _ in range(int(steps)):
            y = y * x
        return y

    signatures, compiled = [], backend.compiled
    monkeypatch.setattr(backend, "compiled", lambda s: signatures.append(s) or compiled(s))
    x, w = np.ones((2, 3, 50), "f2"), np.ones(3, "f2")
    ca.fuse(lambda x, w: block(x, w, w, x)).backward(x, x, w, wrt=("x", "w"))
    ca.fuse(lambda x: ca.gelu(ca.mish(x))).backward(*[np.ones(3)] * 2)
    for steps in (90, 400):
        ca.fuse(lambda x: chain(x, steps)).backward(x, x)  # noqa: B023
    sizes = []
    for signature in signatures:
        source = print_kernel(signature)
        assembly = jit._machine(signature.target).emit_assembly(jit.llvm().parse_assembly(source))
        sizes.append(sum(map(int, re.findall(r"subq\s+\$(\d+), %rsp", assembly))))
        estimate = frame(signature.program, signature.chains, signature.target, source)
        assert sizes[-1] <= min(1.25 * estimate.likely + 2048, estimate.most)
    assert max(sizes) > 4096


@linux
def test_the_thread_that_compiled_has_left_its_heap_to_the_next():
    python("""
        import os, threading
        from cudnn_act.backends.cpu.compile_thread import on_compile_thread
        for _ in range(500):
            thread = on_compile_thread(threading.get_native_id)()
            assert not os.path.exists(f"/proc/self/task/{thread}")
    """)


@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.slow)])
def test_evicted_kernels_leave_memory_flat(count):
    python(
        f"""
        import gc, numpy as np, psutil, cudnn_act as ca
        from cudnn_act.backends.cpu.backend import compiled
        from cudnn_act.formula.hoisting import hoist
        x = np.float32([1, 2, 3])

        def churn(numbers, evict):
            readings = []
            for n in numbers:
                assert ca.fuse(lambda x: x * 2 + n)(x)[0] == 2 + n
                if evict and n % 16 == 15:
                    compiled.cache_clear()
                    hoist.cache_clear()
                if n % 16 == 15 and (evict or n > numbers[-64]):
                    gc.collect()
                    readings.append(psutil.Process().memory_info().rss)
            # On a busy machine, one reading can include compiler threads that are still ending.
            return min(readings[-4:])

        # The short run cannot wait for the caches to fill up.
        warm, evict = (96, True) if {count} < 1000 else (2000, False)
        # A heap may grow by one step at any time. A leak grows it in every round.
        readings = [churn(range(warm), evict)]
        for start in range(warm, warm + 3 * {count}, {count}):
            readings.append(churn(range(start, start + {count}), evict))
            if readings[-1] - readings[-2] < (1 << 20) + 200 * {count}:
                break
        else:
            raise AssertionError(readings)
        """,
        timeout=1200,
    )
