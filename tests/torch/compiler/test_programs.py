"""Random programs through the backend and in eager mode.

They have views, in-place ops, reductions, dropout and checkpoints. Each runs at several sizes
before its backward passes, with the usual size thresholds or with none.
"""

import contextlib
import functools
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cudnn_act as ca
from tests.torch.compiler.test_backend import fused
from tests.torch.compiler.test_training import Offloading

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

#: Each takes two square matrices and gives one. These write to nothing, and may be checkpointed.
VALUES = [
    *("{a} + {b}", "{a} * {b}", "{a} - 0.5", "{a} / ({b} * {b} + 1)", "2 * {a}.sigmoid() - 1"),
    *("F.silu({a})", "{a}.tanh()", "F.relu({a})", "{a} * {a}.sigmoid()", "ca.gelu({a})"),
    *("torch.where({a} > 0.25, {a}, {b})", "{a}.clamp(-1, 1)", "{a} * {b}[0]", "{a}.detach()"),
    *("{a} + {b}.mean(1, keepdim=True).cos()", "{a} @ {b} / len({a})", "torch.mm({a}, {b}).sin()"),
    *("{a}.t()", "{a}.reshape(-1).view({a}.shape)", "{a}.contiguous()", "{a}[:]", "{a}.clone()"),
    *("{a}.double()", "F.pad({a}, (0, 0))", "F.pad({a} * 2, (1, 0, 0, 1))[1:, :-1]"),
    *("F.dropout({a}, 0.5)", "F.dropout({a}.sin(), 0.25) * {b}", "F.dropout({a}, 0.5, False)"),
    "F.cross_entropy(F.linear({a}, {b}.sin()), torch.arange({n}), reduction='none') * {b}.cos()",
    "F.cross_entropy({a}[None], torch.arange({n})[None] // 2, label_smoothing=0.1) - {b}",
    # Real tensors get other strides from these than the compiler's fake ones do.
    "F.batch_norm({a}[None], {b}[0].detach() * 0, {b}[1].detach().exp())[0]",
    *("{a}.masked_fill({b} > 0.25, 0.5)", "F.logsigmoid({a})"),
    *("{a}.softmax(-1) * 4", "F.log_softmax({a}, 0)", "{a} - {b}.amax(-1, keepdim=True)"),
    *("{a} * torch.rsqrt({a}.pow(2).mean(-1, keepdim=True) + 1)", "{a} + {b}.mean(0)"),
    *("F.layer_norm({a}, {a}.shape[1:], {b}[0], eps=0.5)", "{a} / ({b}.var(1, keepdim=True) + 1)"),
    *(
        "F.batch_norm({a}, None, None, {b}[0], {b}[1], True, eps=0.5)",
        "F.rms_norm({a}, ({n},), eps=1)",
    ),
    *("F.group_norm({a}[None], 2, {b}[1], eps=0.5)[0]", "F.linear({a}.sin(), {b}.cos()) / {n}"),
    "{a} * {b} + torch.cat((-{a}[..., {n} // 2 :], {a}[..., : {n} // 2]), -1) * 0.5",
    "F.conv1d(F.pad(({a} * {b}).tanh()[None], (1, 0)), {b}[:, :, None].sin())[0, :, 1:] / {n}",
    *("torch.mm(F.gelu({a}), {b}.sin() * 2) / {n}", "(({a} + {b}) * 2).relu() @ {a}.cos() / {n}"),
]
EFFECTS = [
    *("{a} += {b}.clone()", "{a}.mul_(0.5)", "{c} = F.relu({a}, inplace=True)", "{a}.sigmoid_()"),
    *("{c} = F.silu({a}, inplace=True)", "{a}[1] = {b}[2] * 2", "{a}[:2].add_(1)", "{a} -= 1"),
    "with torch.no_grad(): {c} = {a} * 2 + {b}",
    "with torch.no_grad(): {a}.add_(1)",
]


def checkpointed(values):
    first, second = (value.format(a="s", b="t", n="len(s)") for value in values)
    return f"{{c}} = checkpoint(lambda s, t: (lambda s: {second})({first}) * t, {{a}}, {{b}})"


ASSIGNMENTS = st.sampled_from([f"{{c}} = {value}" for value in VALUES])
BLOCKS = st.tuples(st.sampled_from(VALUES), st.sampled_from(VALUES)).map(checkpointed)
KINDS = [ASSIGNMENTS] * 7 + [st.sampled_from(EFFECTS)] * 2 + [BLOCKS]
STATEMENTS = st.sampled_from(KINDS).flatmap(lambda kind: kind)
BACK = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])


def source(statements, kept):
    names, lines = ["x", "y"], []
    for statement, *picks in statements:
        a, b = (names[-1 - n % len(names)] for n in picks)
        lines.append(statement.format(a=a, b=b, c=f"v{len(names)}", n=f"len({a})"))
        names += [f"v{len(names)}"] * ("{c}" in statement)
    results = ", ".join(names[-1 - n % len(names)] for n in (0, *kept))
    return "\n    ".join(["def program(x, y):", *lines, f"return {results},"])


class Case(NamedTuple):
    source: str
    #: The side of the matrices in each call. With the usual thresholds, only 200 is large.
    sizes: tuple[int, ...]
    trains: bool
    is_checkpointed: bool
    has_thresholds: bool
    #: One of ``plain``, ``twice`` (with ``retain_graph``), ``second order`` and ``offloaded``.
    backward: str


CASES = st.builds(
    Case,
    st.builds(
        source,
        st.lists(st.tuples(STATEMENTS, BACK, BACK), min_size=4, max_size=14),
        st.lists(BACK, max_size=2),
    ),
    st.sampled_from([(4,), (200,), (4, 6), (4, 200, 4), (200, 6)]),
    st.sampled_from([True, True, False]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["plain", "twice", "second order", "offloaded"]),
)


def outcome(torch, checkpoint, program, case):
    """The results, the inputs afterwards, who shares memory with whom, and the gradients."""

    def call(leaves):
        inputs = leaves[0] * 1, leaves[1].t() * 1
        return *program(*inputs), *inputs

    torch.manual_seed(0)
    every = [
        torch.randn(2, n, n, dtype=torch.float64, requires_grad=case.trains) for n in case.sizes
    ]
    run = functools.partial(checkpoint, call) if case.is_checkpointed else call
    with Offloading(torch).context if case.backward == "offloaded" else contextlib.nullcontext():
        tensors = [tensor for leaves in every for tensor in run(leaves)]
    memory = [each.untyped_storage().data_ptr() for each in tensors]
    loss = sum(each.cos().sum() for each in tensors)
    if case.trains and case.backward == "twice":
        torch.autograd.grad(loss, every, retain_graph=True)
    if case.trains and case.backward == "second order":
        slopes = torch.autograd.grad(loss, every, create_graph=True)
        loss = sum((slope * leaves).mean() for slope, leaves in zip(slopes, every, strict=True))
    return (
        [each.detach() for each in tensors],
        [memory.index(each) for each in memory],
        [each.requires_grad for each in tensors],
        torch.autograd.grad(loss, every) if case.trains else (),
    )


@pytest.mark.parametrize("examples", [120, pytest.param(4000, marks=pytest.mark.slow)])
def test_values_aliasing_and_gradients_are_eager_modes(
    torch, need, usual, without_thresholds, caplog, examples
):
    checkpoint = functools.partial(need("torch.utils.checkpoint").checkpoint, use_reentrant=False)
    compared, recomputed = [], set()

    @settings(max_examples=examples)
    @given(CASES)
    def check(case):
        names = {"torch": torch, "F": torch.nn.functional, "ca": ca, "checkpoint": checkpoint}
        exec(case.source, names)
        try:
            want = outcome(torch, checkpoint, names["program"], case)
        except RuntimeError:  # autograd forbids this program
            return
        torch.compiler.reset()
        with contextlib.nullcontext() if case.has_thresholds else without_thresholds():
            logged = len(caplog.messages)
            found = outcome(torch, checkpoint, usual(names["program"]), case)
            same = functools.partial(
                torch.testing.assert_close, found, msg=lambda m: f"{m}\n{case.source}\n{case[1:]}"
            )
            same(want, check_stride=True)
            if any("recomputed" in message for message in caplog.messages[logged:]):
                torch.compiler.reset()
                keeping = usual(names["program"], options={"recompute": False})
                same(outcome(torch, checkpoint, keeping, case), rtol=0, atol=0)
                recomputed.add(case.backward)
        compared.append(case)

    check()
    assert len(fused(caplog)) > examples // 2
    assert len(recomputed) > 2
    training = [case for case in compared if case.trains]
    assert any("checkpoint" in case.source and "dropout" in case.source for case in training)
    assert any(c.is_checkpointed and c.has_thresholds and c.sizes[1:] for c in training)
