"""A region's node in autograd, which saves only the values of the region's cut.

The gradient's kernel takes the region's arguments, and then the values that the forward kernel
stored for it. In place of an argument that was not saved it gets a *stand-in*: a tensor with that
argument's shape and its place in autograd, but with only one element, which no kernel reads. A
second derivative flows back through the stand-in.
"""

from __future__ import annotations

import functools
import math
import operator
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cudnn_act.arrays import torch_internals
from cudnn_act.arrays.torch_internals import PRIVATE, SavedHooks
from cudnn_act.calls.operation import Operation
from cudnn_act.support.dtypes import DType
from cudnn_act.torch import autograd
from cudnn_act.torch.compiler.cut import derivatives
from cudnn_act.torch.compiler.cut.drafts import ancestry
from cudnn_act.torch.compiler.cut.fusion import Fusion
from cudnn_act.torch.compiler.cut.saving import Cut
from cudnn_act.torch.compiler.emit.formula import operation_of
from cudnn_act.torch.compiler.emit.head import SlicedGradient
from cudnn_act.torch.compiler.emit.kernel import RegionKernel, Result, is_frozen
from cudnn_act.torch.compiler.emit.recomputing import Hooked, Recomputation, kept, saving_through
from cudnn_act.torch.compiler.metadata import example
from cudnn_act.torch.profiling import profiled


class _Refill(NamedTuple):
    """How to compute a result again."""

    result: int
    #: Takes the tensor to write, and the sources.
    fill: Callable[[Tensor, tuple[object, ...]], object]
    #: Their positions among the arguments of the gradient's kernel.
    sources: list[int]


class _Pass(NamedTuple):
    """What a backward pass does, given which gradients it gets and which are wanted."""

    #: The arguments whose gradients the kernel computes.
    wrt: tuple[str, ...]
    #: Picks the node's gradients from None, the logits' gradient, each dy, and those of ``wrt``.
    pick: Callable[[tuple[Any, ...]], tuple[Tensor | None, ...]]


class Gradient:
    """Gives a region's results their node in autograd. All values go by their positions."""

    def __init__(self, fusion: Fusion, cut: Cut, kernel: RegionKernel) -> None:
        region, draft, body = fusion.region, fusion.draft, kernel.body
        self._kernel, self._cut = kernel, cut
        arguments = range(len(draft.args))
        given = [*arguments, *body.saved]
        #: The arguments of the gradient's kernel that are saved, and the region's among those.
        self._saved = [place for place, number in enumerate(given) if number in cut.saved]
        self._saved_inputs = [n for n in self._saved if n in arguments]
        self._unsaved = [n for n in arguments if n not in cut.saved]
        #: Puts the arguments that are not saved, and then the saved ones, in the kernel's order.
        self._arranged = _picker(map((self._unsaved + self._saved).index, range(len(given))))
        #: The values that the forward kernel stores, each with whether it is a condition.
        self._stored = [
            (n, d is DType.BOOL) for n, d in zip(kernel.saved, body.saved.values(), strict=True)
        ]
        #: Those of them that are results too, so that others may overwrite them.
        self._exposed = {given.index(n) for n in body.saved if n in draft.results}
        #: For each tensor that is not saved, a function that gives a stand-in of any shape.
        self._blanks = [
            (draft.numbers[node], _blanks(example(node).dtype, example(node).device))
            for node in region.tensors
            if draft.numbers[node] not in cut.saved
        ]
        #: A checksum of the region and its cut, by which `checkpoint` notices that its second pass
        #: ran other code.
        self._checksum = zlib.crc32(f"{body.name} {cut.saved}".encode())
        #: The results on which a hook would be called with None, when only others have a gradient.
        self._hookable = [
            region.results.index(n) for n in region.may_go_unused if region.may_be_hooked(n)
        ]

        self._operation = operation_of(
            body, given, draft.typed(draft.results), is_differentiated=True
        )
        self._launch = profiled(
            f"{body.name} (backward)", functools.partial(autograd.gradients, self._operation)
        )
        #: For each result, the arguments that get a gradient from it.
        self._reached = [derivatives.tracked(draft, [result]) for result in draft.results]
        self._from_dy, self._from_argument = derivatives.shared_gradients(
            draft, bool(kernel.padding)
        )
        #: The argument that an output head has made, if there is one.
        self._logits = fusion.head and draft.numbers[fusion.head.logits]
        self._pass = functools.cache(self._plan)

        self._refills: list[_Refill] = []
        for number in cut.consumers:
            used = ancestry(draft.statements, [number], cut.saved)
            sources = [n for n in used if n in cut.saved or n in draft.scalars]
            place = draft.results.index(number)
            again = operation_of(body, sources, draft.typed([number]))
            fill = functools.partial(self._refill, again, kernel.results[place])
            self._refills.append(_Refill(place, fill, list(map(given.index, sources))))

    def track(
        self,
        values: Sequence[Any],
        results: Sequence[Tensor],
        stored: Sequence[Tensor],
        recomputes: bool,
    ) -> Sequence[object]:
        """The results, and then a ``Recomputation`` or None for each that can be recomputed."""
        hooks = PRIVATE.saved_hooks(False)
        is_checkpointing = hooks is not None and torch_internals.is_checkpointing()
        # `checkpoint` holds nothing, and its second pass reads the leaves anew in eager mode too.
        operands = self._operands(values, () if is_checkpointing else self._cut.copied)
        for n, is_condition in self._stored:  # a kernel stores a condition as bytes
            operands.append(stored[n].view(torch.bool) if is_condition else stored[n])
        saved = [operands[n] for n in self._saved]
        if is_checkpointing:
            # `checkpoint` hands each node the tensors that its second pass saves in the same place,
            # and only compares their shapes and dtypes. Should that pass run other code, this empty
            # tensor makes that an error and not a wrong gradient.
            saved.append(torch.empty(0, self._checksum, device="cpu"))
        pending, hooked = list[Any](), list[Hooked]()
        state = self, tuple([operands[n] for n in self._unsaved]), bool(saved), pending
        if hooks is None or is_checkpointing:
            results = _region((state, saved, results), *values)
        else:
            pack = functools.partial(_note, hooked, hooks)
            results = saving_through(pack, _region, ((state, saved, results), *values), {})

        found: list[object] = list(results)
        for n in self._hookable:  # a node of its own only runs when it has a gradient
            (found[n],) = _stand_ins([results[n]], results[n])
        for refill in self._refills if recomputes else ():
            result = results[refill.result]
            if is_checkpointing or not (saved and result.requires_grad):
                found.append(None)
            else:
                found.append(self._recomputation(refill, result, values, operands, hooked, pending))
        return found

    def _operands(self, values: Sequence[Any], copied: Collection[int]) -> list[Any]:
        """The arguments as the gradient's kernel gets them: as they are, copies or stand-ins."""
        operands, tracked, has_curvature = list(values), [], self._cut.has_curvature
        for n, blank in self._blanks:
            operands[n] = blank(values[n].shape)
            if n in has_curvature and values[n].requires_grad:
                tracked.append(n)
        for n in self._saved_inputs:
            value = values[n]
            # Autograd cannot save a tensor that was made in inference mode.
            if (n in copied and torch_internals.is_of_a_leaf(value)) or is_frozen(value):
                if n in has_curvature and value.requires_grad:
                    operands[n] = None
                    tracked.append(n)
                else:
                    operands[n] = value.detach().clone()
        if tracked:
            made = _stand_ins([operands[n] for n in tracked], *[values[n] for n in tracked])
            for n, each in zip(tracked, made):  # noqa: B905  # `strict` is slow
                operands[n] = each
        return operands

    def _recomputation(
        self,
        refill: _Refill,
        result: Tensor,
        values: Sequence[Any],
        operands: Sequence[Any],
        hooked: Sequence[Hooked],
        pending: list[Any],
    ) -> Recomputation:
        """If it reads leaves that an optimizer may step, this adds those to ``pending``."""
        sources, fetches, leaves = [operands[n] for n in refill.sources], {}, []
        for place, n in enumerate(refill.sources):
            is_input = n in self._saved_inputs and operands[n] is values[n]
            if hooked and n in self._saved:
                sources[place], fetches[place] = None, hooked[self._saved.index(n)].peek
            elif is_input or n in self._exposed:
                sources[place], fetches[place] = None, kept(operands[n])
            if is_input and values[n].requires_grad and torch_internals.is_of_a_leaf(values[n]):
                leaves.append(place)
        recomputation = Recomputation(refill.fill, sources, fetches, result)
        if leaves:
            pending.append((weakref.ref(recomputation), leaves))
        return recomputation

    def _refill(self, again: Operation, result: Result, out: Tensor, values: Any) -> None:
        if (kernel := self._kernel).has_views:
            padding = kernel.padding
            out = padding.inside(out, fills=True) if padding else kernel.as_stored(result, out)
        replay = again.replays.run_plain
        if torch_internals.is_observed() or not replay(None, None, None, None, values, (out,)):
            with torch.no_grad():
                if torch_internals.is_transformed():
                    out.copy_(again.forward(values)[0])
                else:
                    profiled(f"{again.name} (recomputed)", again.forward)(values, (out,))

    def backward(self, ctx: Any, dys: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        _, unsaved, has_saved, pending = ctx.state
        for reference, leaves in pending:
            if recomputation := reference():  # a later pass may need it, after an optimizer's step
                recomputation.copy(leaves)
        # After one backward pass, reading `saved_tensors` raises even if nothing was saved.
        values = self._arranged(unsaved + ctx.saved_tensors if has_saved else unsaved)
        if (kernel := self._kernel).has_views:
            pairs = zip(kernel.results, dys, strict=True)
            dys = tuple([dy if dy is None else kernel.as_stored(each, dy) for each, dy in pairs])
        sliced = None
        if self._logits is not None and _is_an_ordinary_pass(dys[0]):
            columns = functools.partial(self._columns, dys, values)
            sliced = SlicedGradient(values[self._logits], columns)
        wrt, pick = self._pass(ctx.needs_input_grad, sliced is None, *[dy is None for dy in dys])
        return pick((None, sliced, *dys, *(self._launch(dys, values, wrt) if wrt else ())))

    def _plan(self, needed: Sequence[bool], is_whole: bool, *is_missing: bool) -> _Pass:
        given = (found for found, lacks in zip(self._reached, is_missing, strict=True) if not lacks)
        reached = set[int]().union(*given)
        wanted = [n for n, is_needed in enumerate(needed[1:]) if is_needed and n in reached]
        places = {n: 2 + self._from_dy[n] for n in wanted if n in self._from_dy}
        if not is_whole and self._logits in wanted:
            places[self._logits] = 1
        rest = sorted({self._from_argument.get(n, n) for n in wanted if n not in places})
        places |= {n: place for place, n in enumerate(rest, 2 + len(is_missing))}
        sources = {n: places[n if n in places else self._from_argument[n]] for n in wanted}
        wrt = tuple(self._operation.names[n] for n in rest)
        return _Pass(wrt, _picker(sources.get(n, 0) for n in range(-1, len(needed) - 1)))

    def _columns(self, dys: tuple[Tensor | None, ...], values: Sequence[Any], part: slice) -> Any:
        """The gradient for a slice of the classes. With the saved statistics, it is elementwise."""
        assert self._logits is not None
        classes = values[self._logits].shape[-1:]
        sliced = [v[..., part] if getattr(v, "shape", ())[-1:] == classes else v for v in values]
        return self._launch(dys, tuple(sliced), (self._operation.names[self._logits],))[0]


def _picker(positions: Iterable[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """As ``itemgetter``, but it gives a tuple of one item too."""
    first, *rest = positions
    return (
        operator.itemgetter(first, *rest) if rest else operator.itemgetter(slice(first, first + 1))
    )


@functools.cache
def _blanks(dtype: torch.dtype, device: torch.device) -> Callable[[torch.Size], Tensor]:
    """Their one element is NaN, so that a kernel which did read it gave no plausible gradient."""
    with torch.inference_mode(False):
        element = torch.full((), math.nan, device=device).to(dtype)
    return functools.lru_cache(maxsize=1024)(element.expand)


def _note(hooked: list[Hooked], hooks: SavedHooks, tensor: Tensor) -> Hooked:
    hooked.append(Hooked(tensor, hooks))
    return hooked[-1]


def _is_an_ordinary_pass(dy: Tensor | None) -> bool:
    """Whether the backward pass builds no graph, and is neither batched nor traced."""
    is_plain = type(dy) is Tensor and PRIVATE.has_storage(dy)
    return is_plain and not (torch.is_grad_enabled() or torch_internals.is_transformed())


class FusedRegion(torch.autograd.Function):
    """The kernel has run already. This only joins its results to the region's arguments."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Any, Sequence[Tensor], Sequence[Tensor]], *_: Any) -> Any:
        ctx.state, saved, results = made
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)  # None is a zero that the kernel need not read
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> Any:
        return ctx.state[0].backward(ctx, dys)


class StandIns(torch.autograd.Function):
    """Gives each of ``stand_ins`` the place in autograd of its tensor. None stands for a copy."""

    @staticmethod
    def forward(ctx: Any, stand_ins: Sequence[Tensor | None], *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        pairs = zip(stand_ins, tensors)  # noqa: B905  # `strict` is slow
        return tuple([own.clone() if each is None else each.detach() for each, own in pairs])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *dys


_stand_ins, _region = map(torch_internals.bare_apply, (StandIns, FusedRegion))
torch_internals.never_compile(node.backward.__code__ for node in (StandIns, FusedRegion))
