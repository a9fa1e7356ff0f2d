"""Random training programs in 16 and 32 bits, through the backend, in eager mode and in float64.

They have values that feed both an exact op and arithmetic, extreme scales, dropout and cross
entropy. Each has several losses with a backward call of their own, and its parameters and its input
buffer are rewritten before those. Every statement is continuous, so that a last bit cannot make a
large error.
"""

from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.torch.compiler.test_backend import fused

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

SIDE = 32
#: `a` and `b` are earlier matrices. torch saves neither the buffer nor the bias, and saves `w`.
SMOOTH = [
    *("{a} + {b}", "{a} * {b}.tanh()", "F.gelu({a} + buffer)", "F.silu({a} + bias)", "{a} * w"),
    *("({a} * 1.1).sin()", "F.gelu(F.layer_norm({a}, [N], w, bias, 0.5))", "{a}.softmax(-1) * N"),
    *("F.rms_norm({a}, [N], w, 0.5)", "{a} @ {b}.tanh() / 6", "{a}.tanh() - (buffer * 2 - 1)"),
    "F.batch_norm({a}, None, None, w, bias, True, eps=0.5).tanh()",
    *("F.dropout({a}.sin(), 0.25)", "{a} @ {b}.cos() / 6 + F.dropout({a}, 0.1) @ {b}.sin() / 6"),
    "F.cross_entropy({a} * 2, labels, reduction='none', label_smoothing=0.1) + {b}.tanh()",
    "F.linear({a}.tanh().expand(2, N, N), {b}.cos()).mean(0) / 6",
]
#: Each is NaN somewhere if one of its ops sees `y` rounded and another does not.
SHARP = [
    "torch.where((y := {a}.detach() * 1.1) <= 1, (1 - y).sqrt(), 0) * {b}",
    "(((y := {a}.detach() * 3.3) - y.floor()) * (y.ceil() - y)).sqrt() + {b}",
    "((y := {a}.detach() * 1.1 + 0.3) - y.amin(-1, keepdim=True)).sqrt() * w",
    "((y := {a}.detach() / 1.7).amax(0, keepdim=True) - y).sqrt() + {b}.sin()",
    "((y := {a}.detach() * 0.7) - y.clamp(max=0.4)).sqrt() * {b}.cos()",
]
EXTREME = [
    "F.layer_norm({a} * {s}, [N], eps={s} * {s}).tanh()",
    "F.rms_norm({a} * {s}, [N], w, {s} * {s})",
    "F.batch_norm({a} * {s}, None, None, None, bias, True, eps={s} * {s})",
    "F.group_norm(({a} * {s})[None], 4, eps={s} * {s})[0].sin()",
    "({a} * ({s} * 1e3)).var(0, keepdim=True) / ({s} * 1e3) / ({s} * 1e3) + {b}",
]
ENDS = [
    *("{a}.tanh()", "{a}.tanh() @ {head}"),
    "F.cross_entropy(F.linear({a}.tanh(), {head}.repeat(5, 1)).float(), labels, reduction='none')",
]
BACK = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])


class Case(NamedTuple):
    dtype: str
    has_autocast: bool
    #: Each has its text, how far back its two operands are, and its scale.
    statements: list[tuple[str, int, int, float]]
    #: How far back the operand of each loss is, and which of `ENDS` follows it.
    losses: list[tuple[int, str]]
    #: Whether `w` is rewritten too. Then only the last products' weights have a gradient left.
    rewrites_w: bool

    @property
    def source(self):
        names, lines = ["u", "v"], []
        for text, *picks, scale in self.statements:
            a, b = (names[-1 - n % len(names)] for n in picks)
            names.append(f"h{len(names)}")
            scale = 0.01 if self.dtype == "float16" else scale  # noqa: PLW2901
            lines.append(f"{names[-1]} = {text.format(a=a, b=b, s=scale)}")
        ends = [
            end.format(a=names[-1 - (back + n) % len(names)], head=f"heads[{n}]")
            for n, (back, end) in enumerate(self.losses)
        ]
        head = "def program(u, v, buffer, w, bias, heads, labels):"
        return "\n    ".join([head, *lines, f"return {', '.join(ends)},"])


TEXTS = st.sampled_from([SMOOTH, SHARP, EXTREME, SMOOTH, SMOOTH]).flatmap(st.sampled_from)
CASES = st.builds(
    Case,
    st.sampled_from(["bfloat16", "float16", "float32"]),
    st.booleans(),
    st.lists(st.tuples(TEXTS, BACK, BACK, st.sampled_from([1e15, 1e-13])), min_size=3, max_size=7),
    st.lists(st.tuples(BACK, st.sampled_from(ENDS)), min_size=1, max_size=3),
    st.sampled_from([False, False, True]),
)


def outcome(torch, program, case, dtype, retains):
    """The results, and after each backward call the gradients, some of which are None."""
    torch.manual_seed(0)

    def draw(*shape):
        return torch.randn(shape).to(getattr(torch, case.dtype)).to(dtype)

    u, v = (draw(SIDE, SIDE).requires_grad_() for _ in range(2))
    buffer, dy = draw(SIDE, SIDE), draw(SIDE, SIDE)
    w, bias = (torch.nn.Parameter(draw(SIDE)) for _ in range(2))
    heads = [torch.nn.Parameter(draw(SIDE, SIDE)) for _ in case.losses]
    labels = torch.randint(SIDE, (SIDE,)).index_fill(0, torch.tensor([3, 4]), -100)
    with torch.autocast("cpu", torch.bfloat16, case.has_autocast and dtype is torch.float32):
        results = program(u, v, buffer, w, bias, heads, labels)
    for each in buffer, bias, *[w] * case.rewrites_w:
        each.data.mul_(-2)
    found, wanted = list(results), heads if case.rewrites_w else [u, v, w, bias, *heads]
    for result in results:
        if result.requires_grad:
            seed = dy if result.ndim == 2 else dy[0]
            found += torch.autograd.grad(
                result, wanted, seed.to(result.dtype), retain_graph=retains, allow_unused=True
            )
    return [each if each is None else each.detach().double() for each in found]


@pytest.mark.parametrize("examples", [60, pytest.param(2000, marks=pytest.mark.slow)])
def test_no_error_is_much_larger_than_eager_modes(torch, fast, caplog, examples):
    compared = []

    @settings(max_examples=examples)
    @given(CASES)
    def check(case):
        names = {"torch": torch, "F": torch.nn.functional, "N": SIDE}
        exec(case.source, names)
        program, dtype, retains = names["program"], getattr(torch, case.dtype), False
        try:
            exact = outcome(torch, program, case, torch.float64, retains)
        except RuntimeError:  # two losses share a node that saves a tensor
            exact = outcome(torch, program, case, torch.float64, retains := True)
        try:
            eager = outcome(torch, program, case, dtype, retains)
        except RuntimeError:  # under autocast, torch's norms refuse some mixes of dtypes
            assert case.has_autocast
            return
        torch.compiler.reset()
        ours = outcome(torch, fast(program), case, dtype, retains)
        is_cast = case.has_autocast and dtype is torch.float32
        unit = torch.finfo(torch.bfloat16 if is_cast else dtype).eps
        for n, (found, theirs, want) in enumerate(zip(ours, eager, exact, strict=True)):
            where = f"value {n} of\n{case.source}\n{case.dtype}, autocast: {is_cast}"
            assert (found is None) == (theirs is None), where
            if theirs is not None and theirs.isfinite().all():
                assert found.isfinite().all(), where
                bound = 2 * (theirs - want).norm() + 2 * unit * want.norm()
                assert (found - want).norm() <= bound, where
        compared.append((case, retains))

    check()
    assert len(fused(caplog)) > examples
    assert "recomputed" in caplog.text
    for kind in "dropout", "cross_entropy", "in slices":
        assert any(kind in message for message in fused(caplog))
    for dtype in "bfloat16", "float16", "float32":
        texts = {each[0] for c, _ in compared if c.dtype == dtype for each in c.statements}
        assert texts.intersection(SHARP)
        assert texts.intersection(EXTREME)
    assert any(len(case.losses) > 1 and not retains for case, retains in compared)
    assert any(case.rewrites_w for case, _ in compared)
