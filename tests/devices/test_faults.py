"""A failure at any cuDNN or CUDA call leaks nothing and leaves the library usable."""

import collections
import gc
import itertools
import threading

import numpy as np
import psutil
import pytest

import cudnn_act as ca
from cudnn_act.backends.cuda import backend as cuda_backend
from cudnn_act.backends.cuda import nvrtc
from cudnn_act.backends.cudnn import library as binding
from cudnn_act.devices import gpu
from testkit.helpers import normal, python
from testkit.rigs import CudaRig

X = normal(300)
INTERNAL_ERROR = 4000
RUNTIME_CALLS = (
    *("getDevice", "getDeviceCount", "streamIsCapturing", "streamWaitEvent"),
    *("eventCreateWithFlags", "eventRecord", "eventQuery", "eventDestroy"),
)


class Injected(RuntimeError):  # noqa: N818
    pass


class Saboteur:
    """Fails the call that is `countdown` calls away, and counts those that went through."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.countdown = -1
        self.failed = None
        self.done = collections.Counter()

    def wrap(self, name, real, fail=None):
        def call(*args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                return real(*args, **kwargs)
            self.countdown -= 1
            doomed = self.countdown == -1
            # Cleaning up takes effect even when it reports an error, or nothing could be asserted.
            if not doomed or "Destroy" in name:
                result = real(*args, **kwargs)
                self.done[name] += 1
            if not doomed:
                return result
            self.failed = name
            if fail is None:
                raise Injected(name)
            return fail

        return call

    def patch(self, owner, name, **options):
        self.monkeypatch.setattr(owner, name, self.wrap(name, getattr(owner, name), **options))

    def each_failure(self, scenario):
        """Run with the first call failing, then the second, and so on. Yields after each."""
        for n in itertools.count():
            self.countdown, self.failed = n, None
            try:
                scenario()
            except (Injected, ca.Error):
                assert self.failed
            self.countdown = -1
            if self.failed is None:
                return
            yield self.failed


@pytest.mark.simulated
def test_each_cudnn_and_cuda_call_fails_in_turn(machine, libcudnn, monkeypatch):
    rig, saboteur = CudaRig(), Saboteur(monkeypatch)
    cuda = rig.cupy.cuda
    with cuda.Device(1):
        x, other = rig.put(X), cuda.Stream(non_blocking=True)
    fused = ca.fuse(lambda x: x + 3)

    def scenario():
        with ca.ActivationDescriptor("elu") as act:
            y = act(x, stream=other)
            dx = act.backward(x, x, y, stream=other)
        return fused(dx, stream=other)

    def settle():
        for op in ca.elu, fused:
            op._operation.forget()
        machine.synchronize_all()
        gpu.gpu(1).in_flight.release_finished()
        gc.collect(0)

    with cuda.Device(1), other:
        expected = rig.get(scenario())
    settle()
    events = len(machine.events)
    for name in binding.CHECKED:
        saboteur.patch(libcudnn.dll, name, fail=INTERNAL_ERROR)
    for name in RUNTIME_CALLS:
        saboteur.patch(gpu.runtime(), name)
    saboteur.patch(cuda, "alloc")
    load = cuda_backend.loaded
    monkeypatch.setattr(
        cuda_backend,
        "loaded",
        saboteur.wrap(
            "load", lambda *a: {n: saboteur.wrap("launch", k) for n, k in load(*a).items()}
        ),
    )

    failed = set()
    for name in saboteur.each_failure(scenario):
        failed.add(name)
        settle()
        assert cuda.Device().id == 0, name
        assert len(machine.events) == events, name
        for kind in ("TensorDescriptor", "ActivationDescriptor"):
            assert saboteur.done[f"cudnnCreate{kind}"] == saboteur.done[f"cudnnDestroy{kind}"], name
        result = scenario()
        with cuda.Device(1), other:
            np.testing.assert_array_equal(rig.get(result), expected)
        settle()
    unreached = {*binding.CHECKED, *RUNTIME_CALLS, "alloc", "load", "launch"} - failed
    # The handle exists by now, and tensor descriptors go with the recipes, outside any call.
    assert unreached == {"cudnnCreate", "cudnnDestroyTensorDescriptor"}


@pytest.mark.simulated
def test_a_handle_that_cannot_be_made_is_tried_again(machine, libcudnn, monkeypatch):
    from cudnn_act.backends.cudnn import resources

    rig = CudaRig()
    monkeypatch.setattr(resources._THREAD, "handles", {})
    monkeypatch.setattr(resources, "_SPARE", collections.defaultdict(list))
    with monkeypatch.context() as broken:
        broken.setattr(libcudnn.dll, "cudnnCreate", lambda out: INTERNAL_ERROR)
        with pytest.raises(ca.CudnnError, match="cudnnCreate failed with CUDNN_STATUS_INTERNAL"):
            ca.relu(rig.put(X))
    np.testing.assert_array_equal(rig.get(ca.relu(rig.put(X))), np.maximum(X, 0))


def test_each_nvrtc_call_fails_in_turn(need, monkeypatch):
    api, saboteur = need("cuda.bindings.nvrtc"), Saboteur(monkeypatch)
    names = ("CreateProgram", "CompileProgram", "GetCUBINSize", "GetCUBIN", "DestroyProgram")
    for name in names:
        saboteur.patch(api, f"nvrtc{name}", fail=(api.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY,))
    failed = list(saboteur.each_failure(lambda: nvrtc.compile_source("", "sm_90")))
    assert len(failed) == len(names)
    assert saboteur.done["nvrtcCreateProgram"] == saboteur.done["nvrtcDestroyProgram"]


@pytest.mark.simulated
@pytest.mark.parametrize("count", [2_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_descriptors_streams_and_plans_come_and_go_in_flat_memory(
    machine, libcudnn, monkeypatch, count
):
    saboteur, process = Saboteur(monkeypatch), psutil.Process()
    for name in ("cudnnCreateActivationDescriptor", "cudnnDestroyActivationDescriptor"):
        saboteur.patch(libcudnn.dll, name)

    def churn(times):
        for n in range(times):
            act, stream = ca.ActivationDescriptor("elu", n), ca.Stream()
            ca.celu.bind(X, n + 1)()
            if n % 2:
                act.close(), stream.close()
        gc.collect()
        objects = len(gc.get_objects())  # first, because that list itself takes megabytes
        return process.memory_info().rss, objects, len(machine.streams)

    before, after = churn(1000), churn(count)
    assert after[0] - before[0] < 4 << 20
    assert after[1] - before[1] < 500
    assert after[2] == before[2]
    assert list(saboteur.done.values()) == [count + 1000] * 2


def test_exit_with_live_objects_is_silent(need):
    need("cupy_backends")
    for prelude in ("", "from testkit import simulator; simulator.install()"):
        done = python(f"""
            {prelude}
            import numpy as np, cudnn_act as ca
            from testkit.rigs import CudaRig, HostRig
            rig = CudaRig() if "cuda" in ca.available_backends() else HostRig()
            x, stream = rig.put(np.ones(9, "f4")), ca.Stream()
            act, layer = ca.ActivationDescriptor("relu"), ca.Layer("PRelu", slope=[1])
            cycle = [act, layer, stream, ca.selu.bind(x), act(x, stream=stream), layer(x)]
            cycle.append(cycle)
            stream.__enter__()
        """)
        assert done.stdout + done.stderr == ""
