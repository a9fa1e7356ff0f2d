"""A region's node in autograd, which saves only the values of the region's cut.

The gradient's kernel takes the region's arguments, and then the values that the forward kernel
stored for it. In place of an argument that was not saved it gets a *stand-in*: a tensor with that
argument's shape and its place in autograd, but with only one element, which no kernel reads. A
second derivative flows back through the stand-in.
"""

from __future__ import annotations

import functools
import math
import weakref
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.operation import Operation
from cudnn_act.torch.compiler.cut import derivatives
from cudnn_act.torch.compiler.cut.drafts import ancestry
from cudnn_act.torch.compiler.cut.fusion import Fusion
from cudnn_act.torch.compiler.cut.saving import Cut
from cudnn_act.torch.compiler.emit.formula import operation_of
from cudnn_act.torch.compiler.emit.head import SlicedGradient
from cudnn_act.torch.compiler.emit.kernel import RegionKernel, Result, is_frozen
from cudnn_act.torch.compiler.emit.recomputing import Kept, Recomputation, noting
from cudnn_act.torch.compiler.metadata import example
from cudnn_act.torch.profiling import profiled


class _Refill(NamedTuple):
    """How to compute a result again."""

    result: int
    #: Takes the tensor to write, and then the sources.
    fill: Callable[..., object]
    #: Their positions among the arguments of the gradient's kernel.
    sources: list[int]


class Gradient:
    """Runs a region's kernel under autograd. Arguments and results go by their positions."""

    def __init__(self, fusion: Fusion, cut: Cut, kernel: RegionKernel) -> None:
        region, draft, body = fusion.region, fusion.draft, kernel.body
        self._kernel, self._cut = kernel, cut
        arguments = range(len(draft.args))
        given = [*arguments, *body.saved]
        self._saved = [n for n in cut.saved if n in arguments]
        #: For each tensor that is not saved, the one element of its stand-in. That is NaN, so that
        #: a kernel which did read it could not give a plausible gradient.
        self._blanks = {
            draft.numbers[node]: torch.full((), math.nan, device=example(node).device).to(
                example(node).dtype
            )
            for node in region.tensors
            if draft.numbers[node] not in cut.saved
        }
        #: A checksum of the region and its cut, by which `checkpoint` notices that its second pass
        #: ran other code.
        self._checksum = zlib.crc32(f"{body.name} {cut.saved}".encode())
        #: The results on which a hook would be called with None, when only others have a gradient.
        self._hookable = [
            region.results.index(n) for n in region.may_go_unused if region.may_be_hooked(n)
        ]

        operation = operation_of(body, given, draft.typed(draft.results), is_differentiated=True)
        self._names = operation.names
        self._launch = profiled(f"{body.name} (backward)", operation.backward)
        #: For each result, the arguments that get a gradient from it.
        self._reached = [derivatives.tracked(draft, [result]) for result in draft.results]
        self._from_dy, self._from_argument = derivatives.shared_gradients(
            draft, bool(kernel.padding)
        )

        #: The argument that an output head has made, if there is one.
        self._logits = fusion.head and draft.numbers[fusion.head.logits]

        self._refills: list[_Refill] = []
        for number in cut.consumers:
            used = ancestry(draft.statements, [number], cut.saved)
            sources = [n for n in used if n in cut.saved or n in draft.scalars]
            place, again = (
                draft.results.index(number),
                operation_of(body, sources, draft.typed([number])),
            )
            fill = functools.partial(self._refill, again, kernel.results[place])
            fill_in_profile = profiled(f"{body.name} (recomputed)", fill)
            self._refills.append(_Refill(place, fill_in_profile, list(map(given.index, sources))))

    def track(self, values: Sequence[Any]) -> tuple[object, ...]:
        """The results, and then a ``Recomputation`` or None for each that can be recomputed."""
        hooks = torch_internals.saved_hooks()
        is_checkpointing = hooks is not None and torch_internals.is_checkpointing()
        # `checkpoint` holds nothing, and its second pass reads the leaves anew in eager mode too.
        operands = self._operands(values, () if is_checkpointing else self._cut.copied)
        saved: list[Any] = []
        if hooks is None or is_checkpointing:
            results = _region(self, operands, *values)
            if self._refills and hooks is None and (node := results[0].grad_fn):
                saved = list(map(Kept.of, node.saved_tensors))
        else:
            results = noting(hooks, saved, _region, self, operands, *values)
        recomputations: list[Recomputation | None] = [None] * len(self._refills)
        if self._refills and saved:
            known = self._restored(results[0].grad_fn, saved)
            recomputations = [
                Recomputation(fill, [known[n] for n in sources], results[place])
                for place, fill, sources in self._refills
            ]
            results[0].grad_fn.recomputations = list(map(weakref.ref, recomputations))
        for n in self._hookable:  # a node of its own only runs when it has a gradient
            results = (*results[:n], *_stand_ins([results[n]], results[n]), *results[n + 1 :])
        return *results, *recomputations

    def _operands(self, values: Sequence[Any], copied: Collection[int]) -> list[Any]:
        """The arguments for the gradient's kernel. Each is itself, a copy or a stand-in."""
        new = {n: blank.expand(values[n].shape) for n, blank in self._blanks.items()}
        for n in self._saved:
            # Autograd cannot save a tensor that was made in inference mode.
            if is_frozen(value := values[n]) or (
                n in copied and torch_internals.is_of_a_leaf(value)
            ):
                new[n] = value.detach().clone()
        if tracked := [n for n in new if n in self._cut.has_curvature and values[n].requires_grad]:
            made = _stand_ins([new[n] for n in tracked], *[values[n] for n in tracked])
            new.update(zip(tracked, made, strict=True))
        return [new.get(n, value) for n, value in enumerate(values)]

    def forward(self, ctx: Any, operands: list[Any], values: tuple[Any, ...]) -> tuple[Tensor, ...]:
        results, stored = self._kernel.launch(values)
        saved = [operands[n] for n in self._saved]
        for n in self._kernel.saved:  # a kernel stores a condition as bytes
            saved.append(
                stored[n].view(torch.bool) if stored[n].dtype is torch.uint8 else stored[n]
            )
        if torch_internals.is_checkpointing():
            # `checkpoint` hands each node the tensors that its second pass saves in the same place,
            # and only compares their shapes and dtypes. Should that pass run other code, this empty
            # tensor makes that an error and not a wrong gradient.
            saved.append(torch.empty(0, self._checksum, device="cpu"))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)  # None is a zero that the kernel need not read
        ctx.gradient, ctx.has_saved, ctx.recomputations = self, bool(saved), ()
        ctx.unsaved = [None if n in self._saved else each for n, each in enumerate(operands)]
        return tuple(results)

    def backward(self, ctx: Any, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        kernel, dys, reached = self._kernel, list[Tensor | None](), set[int]()
        for result, dy, arguments in zip(kernel.results, given, self._reached, strict=True):
            dys.append(None if dy is None else kernel.as_stored(result, dy))
            if dy is not None:
                reached |= arguments
        wanted = [n for n, need in enumerate(ctx.needs_input_grad[2:]) if need and n in reached]
        for reference in ctx.recomputations:
            if pending := reference():  # a later pass may need it, after an optimizer's step
                pending.copy_leaves()
        # After one backward pass, reading `saved_tensors` raises even if nothing was saved.
        saved = ctx.saved_tensors if ctx.has_saved else ()
        found = {n: dys[self._from_dy[n]] for n in wanted if n in self._from_dy}
        values = self._restored(ctx, saved)
        if self._logits in wanted and _is_an_ordinary_pass(dys[0]):
            columns = functools.partial(self._columns, tuple(dys), values)
            found[self._logits] = SlicedGradient(values[self._logits], columns)
        if rest := sorted({self._from_argument.get(n, n) for n in wanted if n not in found}):
            computed = self._launch(tuple(dys), values, tuple([self._names[n] for n in rest]))
            found.update(zip(rest, computed, strict=True))
        gradients: list[Tensor | None] = [None] * len(ctx.unsaved)
        for n in wanted:
            gradients[n] = found[n if n in found else self._from_argument[n]]
        return gradients

    def _columns(self, dys: tuple[Tensor | None, ...], values: Sequence[Any], part: slice) -> Any:
        """The gradient for a slice of the classes. With the saved statistics, it is elementwise."""
        assert self._logits is not None
        classes = values[self._logits].shape[-1:]
        sliced = [v[..., part] if getattr(v, "shape", ())[-1:] == classes else v for v in values]
        return self._launch(dys, tuple(sliced), self._names[self._logits])

    def _restored(self, ctx: Any, saved: Sequence[object]) -> tuple[Any, ...]:
        """The arguments of the gradient's kernel."""
        values, count = list(ctx.unsaved), len(self._saved)
        for place, tensor in zip(self._saved, saved, strict=False):
            values[place] = tensor
        return (*values, *saved[count : count + len(self._kernel.saved)])

    def _refill(self, operation: Operation, result: Result, out: Tensor, *values: object) -> None:
        padding = self._kernel.padding
        out = padding.inside(out, fills=True) if padding else self._kernel.as_stored(result, out)
        if torch_internals.is_transformed():
            out.copy_(operation.forward(values)[0])
        else:
            operation.forward(values, (out,))


def _is_an_ordinary_pass(dy: Tensor | None) -> bool:
    """Whether the backward pass builds no graph, and is neither batched nor traced."""
    is_plain = type(dy) is Tensor and torch_internals.PRIVATE.has_storage(dy)
    return is_plain and not (torch.is_grad_enabled() or torch_internals.is_transformed())


class FusedRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Gradient, operands: list[Any], *values: Any) -> Any:
        return gradient.forward(ctx, operands, values)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradient.backward(ctx, dys)


class StandIns(torch.autograd.Function):
    """Gives each of ``stand_ins`` the place in autograd of the tensor that it stands for."""

    @staticmethod
    def forward(ctx: Any, stand_ins: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([each.detach() for each in stand_ins])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *dys


_stand_ins, _region = map(torch_internals.bare_apply, (StandIns, FusedRegion))
torch_internals.never_compile(node.backward.__code__ for node in (StandIns, FusedRegion))
