"""Dropout through the backend: torch draws the mask, and a region applies it."""

import pytest

from tests.torch.compiler.test_backend import assert_alike, fused
from tests.torch.compiler.test_training import sizes_saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def seeded(torch, function, *args):
    """The result, and the next random numbers."""
    torch.manual_seed(1)
    return function(*args), torch.rand(3, device=args[0].device)


def layouts(torch):
    return {
        "dense": lambda x: x,
        "transposed": lambda x: x.transpose(0, 3),
        "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
        "gaps": lambda x: x[..., 1::2],
        "unaligned": lambda x: x.flatten()[1:],
        "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_masks_values_and_the_generator_are_eager_modes(torch, fast, caplog, randn, dtype):
    def function(*xs):
        dropout = torch.nn.functional.dropout
        return [(dropout(x, 0.1) * 2, dropout(-x, 0.3), dropout(x * x[..., :1] - 1)) for x in xs]

    x = randn(4, 6, 5, 8, dtype=getattr(torch, dtype))
    x[0, 0] = torch.inf  # which gives NaN where it is dropped
    xs = [layout(x.clone()) for layout in layouts(torch).values()]
    compiled = fast(function, options={"eager_rounding": True})
    found, want = (seeded(torch, f, *xs) for f in (compiled, function))
    assert_alike(torch, found, want, rtol=0, atol=0)
    assert sum(each.count("dropout") for each in (m.split(" at ")[0] for m in fused(caplog))) > 12


def adapters(torch, between=lambda x: 0):
    """Three products with LoRA on one input, in the order that PEFT has."""

    def function(x, w, a):
        h, found = torch.nn.functional.silu(x * 2), []
        for n in range(3):
            base = h @ w[n] + between(x)
            found.append(base + torch.nn.functional.dropout(h.to(a.dtype), 0.25) @ a[n])
        return sum(found)

    return function


def test_lora_holds_its_input_and_a_byte_for_each_mask(torch, fast, caplog, randn):
    x, a = (randn(*shape, dtype=torch.float64, grad=True) for shape in ((20, 8), (3, 8, 8)))
    w = randn(3, 8, 8, dtype=torch.float64)
    function, found = adapters(torch), []
    for each in function, (compiled := fast(function)):
        y, after = seeded(torch, each, x, w, a)
        first = torch.autograd.grad(y.square().sum(), (x, a), create_graph=True)
        found.append((y, after, first, torch.autograd.grad(first[0].square().sum(), (x, a))))
    assert_alike(torch, *found)
    assert fused(caplog)[0].startswith("fused mul, silu, dropout, dropout, dropout")
    assert sizes_saved(torch, compiled, x, w, a) == [1, 1, 1, 8]


def test_a_dropout_passes_no_other_draw_and_no_write(torch, fast, randn):
    x, w, a = randn(20, 8), randn(3, 8, 8), randn(3, 8, 8)
    attention = torch.nn.functional.scaled_dot_product_attention

    def written(x, w, a):
        h = x.sin() * 2
        h[0] = 5
        return torch.nn.functional.dropout(h) + 1

    draws = torch.rand_like, torch.bernoulli, lambda x: attention(*[x[None]] * 3, dropout_p=0.5)[0]
    for function in written, *(adapters(torch, lambda x, f=f: f(x.sigmoid())) for f in draws):
        torch.compiler.reset()
        found, want = (seeded(torch, f, x, w, a) for f in (fast(function), function))
        assert_alike(torch, found, want, rtol=1e-4, atol=1e-4)


def test_an_earlier_tensor_may_be_transposed_in_place_meanwhile(torch, fast, randn):
    def function(x):
        product = x @ x
        h = product.sin() * 2
        product.t_()
        y = torch.nn.functional.dropout(h).sin()
        product.t_()
        return y

    x = randn(8, 8)
    assert_alike(torch, *(seeded(torch, f, x) for f in (fast(function), function)))


def test_any_size_and_any_share(torch, usual, caplog, randn):
    def function(x, share):
        unused = torch.nn.functional.dropout(x, 0.5)  # noqa: F841  # it draws all the same
        return torch.nn.functional.dropout(x.sin() * 2, share) + x

    compiled = usual(function)
    for rows, share in (3, 0.2), (5, 0.2), (5000, 0.2), (5000, 1.0), (5000, 0.3), (0, 0.3):
        x = randn(rows, 16, grad=True)
        assert_alike(torch, *(seeded(torch, f, x, share) for f in (compiled, function)))
    assert "left sin, mul, dropout, add" in caplog.text
    assert "fused sin, mul, dropout, add" in caplog.text


def test_the_result_of_attention_is_not_held_twice(torch, fast, randn):
    def function(q, w):
        y = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        return torch.nn.functional.dropout(y, 0.1) @ w

    q, w = randn(2, 2, 16, 8, grad=True), randn(8, 8, grad=True)
    assert sizes_saved(torch, fast(function), q, w) == [1, 4, 4]
