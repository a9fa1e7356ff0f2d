"""The real NVRTC compiles the generated source, and the sm_90 code is what it should be."""

import functools
import re

import numpy as np
import pytest

import cudnn_act as ca
from benchmarks import fusions
from cudnn_act.backends.cuda import nvrtc
from cudnn_act.backends.cuda.backend import BACKEND
from cudnn_act.backends.cuda.form import Tuning
from testkit import oracle
from testkit.helpers import backward_recipe, block, op_named
from tools import sass

FALLBACK = ("celu", "selu", "hardsigmoid", "thresholded_relu")
LOCAL_MEMORY = r"\b(LDL|STL)"
NCHW, CHANNELS = np.zeros((4, 16, 7, 7), "f2"), np.zeros(16, "f2")
NHWC = np.zeros((4, 7, 7, 16), "f2").transpose(0, 3, 1, 2)


@pytest.fixture(autouse=True)
def _tools(need):
    need("cuda.bindings.nvrtc")
    if sass.find_tool("nvdisasm") is None:
        need("nvidia-cuda-nvdisasm")


def source(op, *args):
    return op.explain(*args, backend="cuda").source


@functools.cache
def dense(name, dtype):
    op, rest = op_named(name)
    values = op._definition.arguments((np.zeros(999, dtype), *rest), {})
    (command,) = op._operation.recipe(values, None, "cuda").commands
    return sass.chosen(command.task)


def cases():
    for n, name in enumerate(oracle.ACTIVATIONS):
        for dtype in oracle.HALVES:
            quick = name in FALLBACK or dtype == oracle.HALVES[n % 2]
            yield pytest.param(
                name, dtype, id=f"{name}-{dtype}", marks=() if quick else pytest.mark.slow
            )


@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_a_dense_16_bit_activation_can_keep_up_with_memory(name, dtype):
    kernel = dense(name, dtype)
    hot = kernel.hot_path
    assert hot.count(r"LDG\.E\.128") == hot.count("LDG") == 4
    assert hot.count(r"STG\.E\.128") == hot.count("STG") == 4
    assert not kernel.count(LOCAL_MEMORY)
    assert not kernel.count("CALL"), "a slow path, as of IEEE division"
    assert kernel.per_element <= (24 if name in FALLBACK else 32)


@pytest.mark.parametrize("name", ["celu", "gelu"])
def test_several_loads_are_in_flight_before_any_arithmetic_ends(name):
    instructions = dense(name, oracle.HALVES[0]).instructions
    first_result = next(n for n, line in enumerate(instructions) if "F2FP" in line)
    assert sum("LDG" in line for line in instructions[:first_result]) >= 3


def test_subnormals_are_not_flushed_and_nothing_is_contracted():
    fused = ca.fuse(lambda x, y: ca.where(x > 0, x * y + y, y))
    kernel = sass.disassemble(source(fused, *[np.zeros(9, "f4")] * 2))["wide"]
    assert kernel.count("FMUL") and kernel.count("FSETP")  # noqa: PT018
    assert not kernel.count(r"\.FTZ|FFMA")


def arithmetic(expression):
    prelude = source(ca.relu, np.zeros(9, "f4")).partition("// This kernel's")[0]
    probe = f'extern "C" __global__ void probe(float* p) {{ p[0] = {expression}; }}'
    lines = sass.disassemble(prelude + probe)["probe"].instructions
    until_exit = lines[: next(n for n, line in enumerate(lines) if "EXIT" in line)]
    return [m[1] for line in until_exit if (m := re.search(r"(MUFU\.R..|FFMA|FMUL)", line))]


def test_the_short_division_is_the_fast_path_of_the_ieee_one():
    assert arithmetic("reciprocal(p[1])") == arithmetic("__frcp_rn(p[1])")
    ours, theirs = arithmetic("quotient(p[1], p[2])"), arithmetic("p[1] / p[2]")
    assert [name.replace("FMUL", "FFMA") for name in ours] == theirs


def test_the_short_root_is_the_fast_path_of_the_ieee_one():
    assert arithmetic("root(p[1])") == arithmetic("sqrtf(p[1])")


@pytest.mark.parametrize("x", [NCHW, NHWC], ids=["NCHW", "NHWC"])
def test_channel_operands_keep_wide_accesses_and_need_no_division(x):
    kernels = sass.disassemble(source(ca.scale_shift, x, CHANNELS, CHANNELS))
    for name in ("wide", "straddle"):
        hot = kernels[name].hot_path
        assert hot.count(r"STG\.E\.128") == hot.count("STG") <= hot.count(r"LDG\.E\.128")
    assert not any(kernel.count(f"{LOCAL_MEMORY}|CALL|MUFU|I2F") for kernel in kernels.values())


def test_rows_with_a_gap_keep_vector_accesses():
    h = np.zeros((4, 2 * 3420), "f2")
    kernels = sass.disassemble(source(ca.swiglu, h[:, :3420], h[:, 3420:]))
    for name, width in ("wide", 128), ("narrow", 64):
        hot = kernels[name].hot_path
        assert hot.count(rf"(LDG|STG)\.E\.{width}") == hot.count("LDG|STG") == 3 * hot.in_flight
    assert not any(kernel.count(LOCAL_MEMORY) for kernel in kernels.values())


@pytest.mark.parametrize("x", [NCHW, NHWC], ids=["NCHW", "NHWC"])
def test_a_summing_gradient_has_wide_accesses_and_no_atomics(x):
    recipe = backward_recipe(block, x, (x, CHANNELS, CHANNELS, x), ("x", "w", "b"), "cuda")
    kernels = sass.disassemble(BACKEND.source(recipe.commands[0].task))
    assert kernels["wide"].count(r"LDG\.E\.128") and kernels["wide"].count(r"STG\.E\.128")  # noqa: PT018
    assert not any(kernel.count(rf"{LOCAL_MEMORY}|ATOM|\bRED") for kernel in kernels.values())


def test_a_summing_gradient_in_both_memory_orders_gathers_nothing():
    x, w = np.zeros((4, 16, 8, 8), "f2"), CHANNELS
    dy = np.zeros((4, 8, 8, 16), "f2").transpose(0, 3, 1, 2)
    copy, main, *_ = backward_recipe(ca.prelu, dy, (x, w, 1), ("x", "slope"), "cuda").commands
    for step in copy, main:
        hot = sass.chosen(step.task).hot_path
        assert hot.count(r"(LDG|STG)\.E\.128") == hot.count("LDG|STG") > 0


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 100, 120])
def test_every_generation_compiles(capability):
    mixed = ca.fuse(lambda x, y, z, m: ca.where(m, ca.tanh(x), y * z))
    arrays = [np.zeros(9, dtype) for dtype in (oracle.HALVES[capability % 2], "f2", "f8", bool)]
    image = nvrtc.compile_source(source(mixed, *arrays), nvrtc.architecture(capability))
    assert image.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "capability", [52, *(pytest.param(n, marks=pytest.mark.slow) for n in (53, 60, 61, 62)), 70]
)
def test_the_gpus_that_only_cuda_12_serves_compile_every_skeleton(capability):
    if not nvrtc.version().startswith("12."):
        pytest.skip("needs the NVRTC of the cu12 extra")
    dtype = oracle.HALVES[capability > 60]
    x, w, odd = np.zeros((64, 768), dtype), np.zeros(768, dtype), np.zeros((4, 20001), dtype)
    recipes = (
        ca.quantize._operation.recipe((x, 0.5, 0, "float8_e4m3fn", -1), None, "cuda"),
        ca.swiglu._operation.recipe((x[:, :64], x[:, :64].T), None, "cuda"),
        ca.reduce_mean._operation.recipe((x, 0), None, "cuda"),
        ca.reduce_max._operation.recipe((odd.astype("f8"), -1), None, "cuda"),
        backward_recipe(ca.rms_norm, x, (x, w, 1e-5, -1), ("x", "weight"), "cuda"),
    )
    assert nvrtc.architecture(capability) == f"sm_{capability}"
    for recipe in recipes:
        text = BACKEND.source(recipe.commands[0].task)
        assert nvrtc.compile_source(text, f"sm_{capability}").startswith(b"\x7fELF")


def test_float64_the_maths_library_strides_and_cache_hints_compile(monkeypatch):
    monkeypatch.setattr(BACKEND, "tuning", Tuning(block=512, vectors=2, streaming=True))
    everything = ca.fuse(lambda x, y: ca.gelu(ca.atanh(x)) ** ca.round(ca.sqrt(y)) + ca.log1p(y))
    x = np.zeros((4, 4, 4, 4))
    assert sass.disassemble(source(everything, x, x.T)).keys() == {"single"}
    kernel = sass.disassemble(source(ca.fuse(lambda x: -x), x))["wide"]
    assert kernel.count(r"LDG\.E\.EF\.128") and kernel.count(r"STG\.E\.EF\.128")  # noqa: PT018


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_an_error():
    target = nvrtc.architecture(999)
    assert b".entry wide" in nvrtc.compile_source(source(ca.relu, np.zeros(9)), target)
    with pytest.raises(ca.BackendUnavailableError, match=r"capability 3\.0"):
        nvrtc.architecture(30)


def test_a_compile_error_carries_the_log():
    with pytest.raises(ca.Error, match='identifier "nonsense" is undefined'):
        nvrtc.compile_source("__global__ void k() { nonsense; }", "sm_90")


def test_8_bit_arrays_have_16_byte_accesses_and_float8_its_own_conversion():
    x = np.zeros(99, "f2")
    q = ca.quantize(x, 1.0, dtype="float8_e4m3fn")
    for text in source(ca.quantize, x, 0.5, 0, q.dtype), source(ca.dequantize, q, 0.5):
        hot = sass.disassemble(text)["wide"].hot_path
        assert hot.count(r"(LDG|STG)\.E\.128") == hot.count("LDG|STG")
        assert hot.count("F2FP.*E4M3")


def fused_cases():
    """Each in one of the 16-bit types, the heaviest for certain. `make stress` has them all."""
    heaviest = (
        r"(gelu|squareplus|tanhshrink)\(|block|prelu.*7x7|scale_shift 3x|swiglu|snake|clamped"
        "|softmax of 4096|layer_norm|rms_norm and"
    )
    for n, case in enumerate(fusions.every_case(oracle.ACTIVATIONS)):
        for dtype in oracle.HALVES:
            quick = re.match(heaviest, case.name) and dtype == oracle.HALVES[n % 2]
            marks = () if quick else pytest.mark.slow
            yield pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=marks)


@pytest.mark.parametrize(("case", "dtype"), list(fused_cases()))
def test_a_fused_kernel_and_its_gradient_can_keep_up_with_memory(case, dtype):
    for backward in (False, True)[: 1 + bool(case.wrt)]:
        kernel, moved = sass.fusion(case, dtype, backward)
        hot, elements = kernel.hot_path, kernel.lanes * kernel.in_flight
        assert kernel.per_element <= 9 * moved
        assert 16 * hot.count(r"(LDG|STG)\.E\.128") >= moved * elements
        assert hot.count(r"STG\.E\.128") == hot.count("STG")
        assert not hot.count(f"{LOCAL_MEMORY}|CALL")
