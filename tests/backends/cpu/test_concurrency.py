"""Threads, fork and Ctrl-C."""

import concurrent.futures
import importlib
import os
import sys
import threading

import numpy as np
import pytest

import cudnn_act as ca
from testkit.helpers import assert_same_bits, normal, python

X = normal(5000)
KERNEL_CACHES = {"cpu": "compiled", "cuda": "loaded", "opencl": "built"}


@pytest.fixture
def threads():
    before = ca.get_num_threads()
    yield ca.set_num_threads
    ca.set_num_threads(before)


def test_sixteen_threads_racing_a_first_call_compile_once(rig):
    fused, x, start = ca.fuse(lambda x, k: x * k - 0.71875), rig.put(X), threading.Barrier(16)
    module = importlib.import_module(f"cudnn_act.backends.{rig.backend}.backend")
    kernels = getattr(module, KERNEL_CACHES[rig.backend])
    before = kernels.cache_info().misses

    def call(k):
        start.wait()
        return rig.get(fused(x, k))

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for k, result in enumerate(pool.map(call, range(16))):
            assert_same_bits(result, X * np.float32(k) - 0.71875)
    assert kernels.cache_info().misses - before == 1


def test_closing_a_descriptor_that_other_threads_use_gives_a_result_or_an_error(rig):
    x = rig.put(X)

    def use(act, running):
        while True:
            try:
                y = act(x)
            except ca.ClosedError:
                return
            np.testing.assert_array_equal(rig.get(y), np.clip(X, 0, 1))
            running.set()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for _ in range(15):
            with ca.ActivationDescriptor("clipped_relu", 1) as act:
                running = threading.Event()
                users = [pool.submit(use, act, running) for _ in range(3)]
                assert running.wait(120)
            for user in users:
                user.result()


def test_the_thread_count_does_not_change_a_bit(threads):
    x, w = normal((40, 31, 57, 57)), normal(31)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results += [ca.gelu(x), ca.prelu(x[..., 1:], w)]
    for n, result in enumerate(results):
        assert_same_bits(result, results[n % 2])


def test_a_large_call_lets_python_run():
    plan, turns = ca.gelu.bind(np.ones(1 << 22)), []
    go, interval = threading.Event(), sys.getswitchinterval()
    other = threading.Thread(target=lambda: go.wait() and turns.append("other"))
    other.start()
    sys.setswitchinterval(1000)  # so that only a call can give the other thread its turn
    try:
        go.set()
        for _ in range(1000):
            if not turns:
                plan()
        assert turns == ["other"]
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_cpu_backend_works_after_a_fork_in_the_middle_of_use():
    python(
        """
        import os, threading, numpy as np, cudnn_act as ca
        x, stop = np.linspace(-1, 1, 1 << 23, dtype="f4"), threading.Event()
        expected, act = ca.gelu(x), ca.ActivationDescriptor("relu")

        def keep_compiling(n=0):
            while not stop.is_set():
                ca.fuse(lambda x: x + n)(x)
                n += 1

        threading.Thread(target=keep_compiling).start()
        statuses = []
        for _ in range(6):
            if (child := os.fork()) == 0:
                good = (ca.gelu(x) == expected).all() and ca.mish(0.0) == 0 and act(x)[0] == 0
                act.close()
                os._exit(not good)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        assert statuses == [0] * 6
        """,
        timeout=120,
    )


def test_no_thread_is_still_writing_when_ctrl_c_arrives():
    python("""
        import os, signal, threading, time, numpy as np, cudnn_act as ca
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ca.set_num_threads(4)
        x, out = np.full(1 << 25, 1e30, "f4"), np.zeros(1 << 25, "f4")
        plan = ca.sin.bind(x, out=out)

        def interrupt():
            while not out[0]:
                pass
            signal.raise_signal(signal.SIGINT)

        try:
            threading.Thread(target=interrupt).start()
            while True:
                plan()
        except KeyboardInterrupt:
            out[:] = 0
            time.sleep(0.3)
        assert not out.any()
        assert plan().all()
    """)
