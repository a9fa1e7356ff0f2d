"""What cuDNN does where its documentation promises nothing. No answer fails the stage."""

import functools
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

import cudnn_act as ca
from benchmarks.gpu.bench import Bench, Row, sample
from benchmarks.gpu.contenders import NATIVE
from testkit import oracle
from tools.gpu_report.bare_cudnn import Activation, BareCudnn

X = sample(840, np.dtype(np.float32))
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 1e-40, -1e-40, 0, 6])


def _verdict(got: np.ndarray, want: np.ndarray) -> str:
    wide = got.astype(np.float64)
    if np.isnan(wide).all():
        return "all NaN, or unwritten"
    error = np.max(abs(wide - want) / np.maximum(abs(want), 1))
    tolerance = max(4 * float(ml_dtypes.finfo(got.dtype).eps), 1e-5)
    return "right" if error <= tolerance else f"off by {error:.1e}"


def _ask(bench: Bench, question: str, **cases: Callable[[], str]) -> Row:
    """Cases with the same answer share it."""
    answers: dict[str, list[str]] = {}
    for case, run in cases.items():
        try:
            answer = run()
        except ca.CudnnError as error:
            bench.expect_refusal()
            answer = f"refused with status {error.status}"
        answers.setdefault(answer, []).append(case)
    text = "; ".join(f"{', '.join(names)}: {answer}" for answer, names in answers.items())
    return {"question": question, "answer": text}


def _each_mode(bench: Bench, question: str, run: Callable[[str], str]) -> Row:
    return _ask(bench, question, **{mode: functools.partial(run, mode) for mode in NATIVE})


def _both_ways(bench: Bench, question: str, act: Activation, x: np.ndarray, old: float) -> Row:
    cudnn, (alpha, beta) = BareCudnn(bench), act.blend
    y, slope = oracle.value(act.mode, x), oracle.slope(act.mode, x)
    kept = beta * old if beta else 0
    return _ask(
        bench,
        question,
        forward=lambda: _verdict(cudnn.forward(act, x, old), alpha * y + kept),
        backward=lambda: _verdict(cudnn.backward(act, x, y, old), alpha * slope + kept),
    )


def largest_errors(bench: Bench) -> Iterator[Row]:
    """On every finite float16, and on the tests' sample of the wider types."""
    cudnn = BareCudnn(bench)
    for mode in NATIVE:
        for dtype in (np.float16, np.float32, np.float64):
            x = oracle.sample(dtype)
            x = x[np.isfinite(x)]
            errors = oracle.ulps(cudnn.forward(Activation(mode), x), oracle.value(mode, x))
            worst = {"ulp": f"{errors.max():.3g}", "at": str(x[errors.argmax()])}
            yield {"op": mode, "dtype": x.dtype.name, **worst}


def special_values(bench: Bench) -> Iterator[Row]:
    """The value and the gradient at NaN, the infinities, subnormals and kinks."""
    cudnn = BareCudnn(bench)
    for mode in NATIVE:
        for propagate in (True, False):
            act = Activation(mode, propagate_nan=propagate)
            y = cudnn.forward(act, SPECIAL, old=77)
            slopes = cudnn.backward(act, SPECIAL, y, old=77)
            found = zip(SPECIAL, y, slopes, strict=True)
            results = {str(x): [str(value), str(slope)] for x, value, slope in found}
            yield {"op": mode, "propagate_nan": propagate, "results": results}


def backward_inputs(bench: Bench) -> Iterator[Row]:
    cudnn = BareCudnn(bench)

    def reads(mode: str) -> str:
        act, y = Activation(mode), oracle.value(mode, X)
        usual = cudnn.backward(act, X, y)
        changed = {"x": cudnn.backward(act, -X, y), "y": cudnn.backward(act, X, y[::-1])}
        names = [name for name, dx in changed.items() if not np.array_equal(dx, usual)]
        return " and ".join(names) or "neither"

    def after_forward_in_place(mode: str) -> str:
        y = oracle.value(mode, X).astype(np.float32)
        return _verdict(cudnn.backward(Activation(mode), y, y), oracle.slope(mode, X))

    yield _each_mode(bench, "Which of x and y backward reads", reads)
    yield _each_mode(bench, "Backward with y in place of x", after_forward_in_place)


def coefficients(bench: Bench) -> Iterator[Row]:
    cudnn = BareCudnn(bench)

    def precision(mode: str, saturating: float) -> str:
        (found,) = abs(cudnn.forward(Activation(mode, 0.7), np.float64([saturating])))
        known = {0.7: "float64", float(np.float32(0.7)): "rounded to float32"}
        return known.get(found, f"{found} for 0.7")

    yield _ask(
        bench,
        "The coefficient on float64 arrays",
        elu=lambda: precision("elu", -700),
        clipped_relu=lambda: precision("clipped_relu", 700),
    )


def blending(bench: Bench) -> Iterator[Row]:
    for dtype in ("float16", "float32", "float64"):
        act = Activation("tanh", blend=(2, -0.5))
        yield _both_ways(bench, f"alpha 2, beta -0.5 in {dtype}", act, X.astype(dtype), 3)
    yield _both_ways(bench, "beta 0 over NaN", Activation("tanh", blend=(2, 0)), X, np.nan)


def capture(bench: Bench) -> Iterator[Row]:
    cudnn, act = BareCudnn(bench), Activation("tanh")
    x, y, dy, dx = (bench.rig.put(array) for array in (X, X, np.ones_like(X), X))

    def replayed(want: np.ndarray, *arrays: object) -> str:
        def launch() -> object:
            cudnn.launch(act, *arrays)
            return arrays[-1]

        launch()
        replay = bench.capture([launch])
        bench.poison(arrays[-1])
        replay.run()
        return _verdict(bench.rig.get(arrays[-1]), want)

    yield _ask(
        bench,
        "Graph capture after one call",
        forward=lambda: replayed(oracle.value("tanh", X), x, y),
        backward=lambda: replayed(oracle.slope("tanh", X), y, dy, x, dx),
    )


def other_modes(bench: Bench) -> Iterator[Row]:
    for mode in ("swish", "identity"):
        yield _both_ways(bench, f"The {mode} mode", Activation(mode), X, np.nan)


def bfloat16(bench: Bench) -> Iterator[Row]:
    for mode in ("relu", "tanh"):
        x = X.astype(ml_dtypes.bfloat16)
        yield _both_ways(bench, f"{mode} in bfloat16", Activation(mode), x, np.nan)


def ranks(bench: Bench) -> Iterator[Row]:
    for shape in ((24, 35), (4, 6, 35)):
        question = f"A tensor of rank {len(shape)}"
        yield _both_ways(bench, question, Activation("tanh"), X.reshape(shape), np.nan)
