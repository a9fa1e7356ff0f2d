"""Models in plain torch for the tests of `optimize`, and ways to write a loop over blocks."""

import contextlib
import functools

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Printing(Block):
    def forward(self, x):
        x = self.norm(x)
        print("here")
        return x + self.down(functional.gelu(self.up(x)))


class GPT(nn.Module):
    """One `forward` has the loop, the head and the loss."""

    def __init__(self, depth=3, width=8, block=Block):
        super().__init__()
        blocks = nn.ModuleList(block(width) for _ in range(depth))
        parts = {"embedding": nn.Embedding(50, width), "h": blocks, "norm": nn.LayerNorm(width)}
        self.transformer, self.head = nn.ModuleDict(parts), nn.Linear(width, 50)

    def forward(self, tokens, labels=None):
        rows, length = tokens.shape
        assert length < 100, f"{length} tokens are too many"
        x = self.transformer.embedding(tokens)
        for block in self.transformer.h:
            x = block(x)
        x = self.transformer.norm(x)
        if labels is None:
            return None, self.head(x[:, [-1]])
        logits = self.head(x)
        return functional.cross_entropy(logits.view(rows * length, -1), labels.view(-1)), logits


class Stack(nn.Module):
    """Each function below can be its `forward`. Only what follows the blocks has a `tanh`."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block(8) for _ in range(3))

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Headed(Stack):
    """Each subclass reaches its head, which a `tanh` follows, in another way."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 8)

    @torch.enable_grad()
    def forward(self, x, flag):
        for block in self.blocks:
            x = block(x)
        return self.head(x).tanh() * (2 if flag else 3)

    predict = forward


class ThroughSuper(Headed):
    def forward(self, x, flag):
        return super().forward(x, flag)


class ThroughTwoParents(ThroughSuper):
    def forward(self, *args):
        return super().forward(*args).cos() + self.head.bias


class ThroughItsClass(Headed):
    def forward(self, x, flag):
        return Headed.forward(self, x, flag=flag)


class ThroughAMethodInAContext(Headed):
    def forward(self, x, flag):
        with contextlib.suppress(KeyError):
            x = self.predict(x, flag)
            return -{True: x}[flag]
        return x


class Recursive(Headed):
    def forward(self, x, flag):
        return self.repeat(x, 1 + flag)

    def repeat(self, x, times):
        x = self.repeat(x, times - 1) if times else self.features(x)
        return self.head(x).tanh()


class InBranches(Headed):
    def forward(self, x, flag):
        if flag:
            x = self.features(x)
            return self.head(x).tanh()
        for block in self.blocks[:2]:
            x = block(x)
        return self.head(-x).tanh()


class InABranchThatJoins(Headed):
    def forward(self, x, flag):
        if flag:
            x = self.features(x)
            x = self.head(x)
        else:
            x = self.features(-x)
        return x.tanh()


def with_another_way(function):
    @functools.wraps(function)
    def forward(self, x):
        return functional.silu(x @ self.weight) if self.training else function(self, x)

    return forward


class Expert(nn.Linear):
    forward = with_another_way(nn.Linear.forward)


class WithExpert(Block):
    def __init__(self, width):
        super().__init__(width)
        self.norm = Expert(width, width, bias=False)


def unassigned(self, x, flag, *more, shift=1, **named):
    if flag:
        skip = x
    for block in self.blocks:
        x = block(x)
    return x.tanh() + (skip if flag else shift + len(more) + len(named))


def with_while(self, x, flag):
    done = 0
    while done < 3:
        x = self.blocks[done](x)
        done += 1
        if flag and done == 2:
            break
    return x.tanh() * done


def in_branches(self, x, flag):
    if flag:
        for block in self.blocks:
            x = block(x)
    else:
        x = -x
    y = x.tanh()
    return y + x.cos() * y.sin()


def in_contexts(self, x, flag):
    with torch.set_grad_enabled(flag), contextlib.suppress(KeyError):
        for block in self.blocks:
            x = block(x)
            x = {True: x}[flag]
    return x.tanh(), x.requires_grad


def with_comprehension(self, x, flag):
    results = [block(x) for block in self.blocks]
    scale = 2 if flag else 3
    return [(each + x).tanh() * scale for each in results]


def through_a_method(self, x, flag):
    x = self.features(x)
    return x.tanh()


@torch.no_grad()
def decorated(self, x, flag):
    for block in self.blocks:
        x = block(x)
    return x.tanh(), torch.is_grad_enabled()


def with_closure(self, x, flag):
    def current():
        return x

    for block in self.blocks:
        x = block(x)
    x = x.tanh()
    return current()


def with_locals(self, x, flag):
    for block in self.blocks:
        x = block(x)
    return x.tanh(), locals()["flag"]
