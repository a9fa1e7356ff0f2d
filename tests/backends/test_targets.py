"""Other processors, older GPUs and other launch parameters give the same bits."""

import sys

import numpy as np
import pytest

import cudnn_act as ca
from cudnn_act.backends.cpu import jit
from cudnn_act.backends.cpu.runtime import print_runtime
from cudnn_act.backends.cuda import backend as cuda_backend
from cudnn_act.backends.cuda.form import Tuning
from testkit import oracle
from testkit.helpers import assert_same_bits, normal
from testkit.rigs import CudaRig

X86 = {
    "x86-64": "",
    "sandybridge": "+avx",
    "haswell": "+avx,+avx2,+fma,+f16c",
    "skylake-avx512": "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl",
    "sapphirerapids": "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512bf16,+avx512fp16",
}


def mixture(x, mask):
    return ca.where(mask, ca.gelu(x) - ca.softplus(x), ca.round(x) + ca.tanh(x))


def of_rows(x):
    return ca.rope(ca.softmax(x), x, 2.0)


def convert(like, x):
    return x


def calls():
    """Each reaches every conversion and most primitives. Fresh ops, so that nothing is cached."""
    for dtype in oracle.FLOATS:
        x = oracle.sample(dtype)
        yield ca.fuse(mixture), x, normal(x.shape) > 0
    for dtype in (oracle.HALVES[1], np.float32):
        shapes = (9, 70, 49), (70, 1), (49,)
        yield ca.fuse(lambda x, w, b: x * w + b), *(normal(shape, dtype) for shape in shapes)
    for dtype, width in (oracle.HALVES[1], 37), (np.float32, 429), (np.float64, 20):
        yield ca.fuse(of_rows), normal((45, 2 * width), dtype)
    ties = [
        (np.arange(1 << 19, dtype="u4") << 13) + np.uint32(low) for low in (0, 4095, 4096, 4097)
    ]
    for dtype in oracle.HALVES:
        yield ca.fuse(convert), np.ones((), dtype), np.concatenate(ties).view("f4")


@pytest.mark.parametrize("dtype", oracle.HALVES, ids=str)
def test_narrowing_rounds_to_nearest_even(dtype):
    *_, (_, _, x) = calls()
    with np.errstate(all="ignore"):
        assert_same_bits(ca.fuse(convert)(np.ones((), dtype), x), x.astype(dtype))


@pytest.mark.parametrize("cpu", X86)
def test_another_x86_processor(cpu, monkeypatch):
    host = jit.host()
    if not host.is_x86:
        pytest.skip("needs an x86 processor")
    target = jit.Target(host.triple, cpu, X86[cpu])
    runs_here = all(host.has(feature[1:]) for feature in filter(None, X86[cpu].split(",")))
    expected = [op(*arrays) for op, *arrays in calls()]
    monkeypatch.setattr(jit, "host", lambda: target)
    for (op, *arrays), want in zip(calls(), expected, strict=True):
        assert jit.compile_object(op.explain(*arrays).source, target).startswith(b"\x7fELF")
        if runs_here:
            assert_same_bits(op(*arrays), want)


def test_the_lanes_of_avx512_in_the_registers_of_this_processor(monkeypatch):
    expected = [op(*arrays) for op, *arrays in calls()]
    monkeypatch.setattr(jit.Target, "vector_bits", 512)
    monkeypatch.setattr(jit.Target, "is_x86", False)  # whose ties need a vector to be a register
    target = jit.host()._replace(cpu="generic")  # a key of its own in the caches
    monkeypatch.setattr(jit, "host", lambda: target)
    for (op, *arrays), want in zip(calls(), expected, strict=True):
        assert "<16 x float>" in op.explain(*arrays).source or want.dtype == np.float64
        assert_same_bits(op(*arrays), want)


@pytest.mark.skipif(sys.platform == "win32", reason="the runtime takes signal numbers from Python")
def test_aarch64_compiles(monkeypatch):
    jit.llvm().initialize_all_targets()
    jit.llvm().initialize_all_asmprinters()
    target = jit.Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    monkeypatch.setattr(jit, "host", lambda: target)
    sources = [op.explain(*arrays).source for op, *arrays in calls()]
    for source in (*sources, print_runtime(target)):
        machine = jit.compile_object(source, target, optimise=True)[18:20]
        assert int.from_bytes(machine, "little") == 183  # EM_AARCH64


def test_a_thread_in_flush_to_zero_mode_keeps_subnormals_and_its_mode(need):
    torch, x = need("torch"), np.tile(oracle.sample(np.float32), 64)
    tiny = np.float32([1e-40])

    def results():
        return ca.silu(x), ca.sigmoid(x), ca.fuse(lambda x, k: x + 2 * k)(x, 3e-41)

    expected = results()
    assert torch.set_flush_denormal(True)
    try:
        found = results()
        still_flushing = not (tiny * np.float32(1)).view("u4")[0]
    finally:
        torch.set_flush_denormal(False)
    assert still_flushing
    for got, want in zip(found, expected, strict=True):
        assert_same_bits(got, want)


@pytest.mark.simulated
def test_the_cuda_code_for_turing(machine, monkeypatch, tmp_path):
    monkeypatch.setattr("testkit.simulator.kernels.Module.arch", 750)
    monkeypatch.setenv("CUDNN_ACT_CACHE_DIR", str(tmp_path))  # CuPy remembers modules by path
    cuda_backend.loaded.cache_clear()
    for op, *arrays in calls():
        assert_same_bits(CudaRig().run(op, *arrays), op(*arrays))
    cuda_backend.loaded.cache_clear()


@pytest.mark.parametrize(
    "tuning", [Tuning(block=64, vectors=8, grid=7), Tuning(block=512, vectors=1, streaming=True)]
)
def test_other_launch_parameters(cuda, monkeypatch, tuning):
    monkeypatch.setattr(cuda_backend.BACKEND, "tuning", tuning)
    op, x = ca.fuse(lambda x, k: x * k), np.round(normal((1 << 20) + 777))
    assert_same_bits(cuda.run(op, x, 3), x * 3)
    assert cuda.run(op.backward, x, np.sign(x), np.ones(1, "f4"), wrt="k") == abs(x).sum(dtype="f8")
