"""A region's forward kernel, and the views between its arrays and torch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from cudnn_act.arrays import torch_internals
from cudnn_act.calls.arguments import Abstract
from cudnn_act.formula.reductions import Axes
from cudnn_act.support.sizes import Shape
from cudnn_act.torch.compiler import layouts, log
from cudnn_act.torch.compiler.cut import placing
from cudnn_act.torch.compiler.cut.fusion import Fusion
from cudnn_act.torch.compiler.emit.formula import Body, operation_of
from cudnn_act.torch.compiler.functions.entry import Objection
from cudnn_act.torch.compiler.metadata import example, hints, same_shape
from cudnn_act.torch.profiling import profiled


class Result(NamedTuple):
    #: Its place among what the kernel stores. Autocast's casts of one value share one.
    place: int
    dtype: torch.dtype
    #: For a statistic, the reduced axes. The kernel keeps them, with length 1.
    axes: Axes
    #: Whether torch's tensor lacks those axes.
    is_squeezed: bool


class RegionKernel:
    """It *stores* the region's results, then the values to save, then new running statistics."""

    def __init__(self, fusion: Fusion) -> None:
        region, draft, cut = fusion.region, fusion.draft, fusion.cut
        template, overwrites, self.padding, self._is_row_major = fusion.destination
        self._has_outs = bool(overwrites or self.padding or self._is_row_major)
        self._template = draft.numbers[template]
        saved = {n: draft.dtype(n) for n in (cut.saved if cut else ()) if n in draft.statements}
        self.body = Body(
            log.names(region.shown),
            draft.statements,
            draft.dtype(self._template),
            saved,
            cut.by_result if cut else (),
        )
        stored = list(dict.fromkeys([*draft.results, *saved, *draft.updates.values()]))
        self._stored, self.saved = len(stored), list(map(stored.index, saved))
        #: For each argument that is a running statistic, the place of its new value.
        self._updates = [(n, stored.index(new)) for n, new in draft.updates.items()]
        types = draft.typed(stored)
        for argument, place in self._updates:
            types[place] = stored[place], draft.dtype(argument)
        leading = sum(example(node).is_floating_point() for node in draft.args[: self._template])
        tensors = (
            example(node) for node in (region.largest, *draft.args) if node not in region.scalars
        )
        predicted = [(each.dtype, layouts.order_of(each)) for each in tensors]
        self._operation = operation_of(
            self.body, range(len(draft.args)), types, leading, layouts=predicted
        )
        self._forward = profiled(self.body.name, self._operation.forward)

        whole = example(region.largest)
        self.results = [
            Result(
                stored.index(draft.numbers[node]),
                example(node).dtype,
                () if same_shape(example(node), whole) else region.rowwise[0].axes,
                region.analysis.steps[node].is_squeezed,
            )
            for node in region.results
        ]
        #: A group norm's kernel sees two axes for the channels, in its results and these arguments.
        self._groups, self._channel_axis = region.groups, 1 - whole.ndim
        #: The shape that the kernel gives a statistic of each channel.
        self._of_channels = (1, -1, *[1] * (whole.ndim - 2))
        self.grouped = [
            draft.numbers[node]
            for node in region.tensors
            if region.groups
            and example(node).ndim >= whole.ndim - 1
            and node not in region.parameters
        ]
        if self.padding:
            shapes = (same_shape(example(node), example(region.results[0])) for node in draft.args)
            self._template = next(n for n, fits in enumerate(shapes) if fits)
        #: Whether torch's tensors have other shapes than the kernel's arrays.
        self.has_views = bool(
            self.padding or self._groups or any(r.is_squeezed for r in self.results)
        )
        places = [result.place for result in self.results]
        #: Each result's place, and whether that tensor is also saved or given as another result.
        self._places = [(n, n in self.saved or places.count(n) > 1) for n in places]
        self._check(fusion)

    def _check(self, fusion: Fusion) -> None:
        region, draft = fusion.region, fusion.draft

        def abstract(number: int, node: Node) -> object:
            if node not in region.tensors:
                return 1.0
            shape = hints(example(node).shape)
            return Abstract(
                self._split(shape) if number in self.grouped else shape, draft.dtype(number)
            )

        values = tuple(abstract(*each) for each in enumerate(draft.args))
        try:
            self._operation.check(values)
            shapes = self._operation.infer(values).shapes
        except (TypeError, ValueError) as error:
            raise Objection(f"no kernel takes its arguments ({error})") from error
        for node, result in zip(region.results, self.results, strict=True):
            wanted = placing.kernels_shape(region, node)
            if shapes[result.place] != (self._split(wanted) if self._groups else wanted):
                raise Objection("its result has another shape than its arguments broadcast to")

    def launch(
        self, values: tuple[Any, ...], fits: Callable[[], bool], is_observed: int
    ) -> tuple[list[Tensor], Sequence[Tensor]] | None:
        """The region's results, and all that the kernel has stored. None unless ``fits()``.

        A call is only recorded after it has fitted, so one that is replayed needs no such check.
        """
        padded, out = self._outs(values[self._template]) if self._has_outs else (None, None)
        if self._updates:
            values, out = self._updating(values, out)
        replay = self._operation.replays.run_plain
        if is_observed or (stored := replay(None, None, None, None, values, out)) is None:
            if not fits():
                return None
            with torch.no_grad():
                stored = self._forward(values, out)
        # After `detach`, autograd takes a result neither for a view nor for a tensor that is saved.
        if padded is not None:
            return [padded.detach()], stored
        if self.has_views:
            return [self._as_shown(r, stored[r.place]).detach() for r in self.results], stored
        return [
            stored[n].detach() if is_shared else stored[n] for n, is_shared in self._places
        ], stored

    def _updating(
        self, values: tuple[Any, ...], out: tuple[Tensor | None, ...] | None
    ) -> tuple[tuple[Any, ...], tuple[Tensor | None, ...]]:
        """The arguments and ``out`` with which the kernel updates running statistics in place."""
        given, outs = list(values), list(out or [None] * self._stored)
        for argument, place in self._updates:
            # torch does not count this write either, so it goes through `data`.
            given[argument] = outs[place] = values[argument].data.view(self._of_channels)
        return tuple(given), tuple(outs)

    def _outs(self, template: Tensor) -> tuple[Tensor | None, tuple[Tensor | None, ...] | None]:
        """The padded result if there is one, and the kernel's ``out``."""
        padded = None
        if self.padding:
            outs = [self.padding.inside(padded := self.padding.empty(template), fills=True)]
        elif self._is_row_major:
            sizes = list(enumerate(template.shape, -template.ndim))
            outs = [
                template.new_empty([1 if a in each.axes else n for a, n in sizes], dtype=each.dtype)
                for each in dict.fromkeys(self.results)
            ]
        elif torch_internals.is_watched() or is_frozen(template):
            return None, None
        else:
            outs = [template.detach()]  # so that autograd does not take the result for a view
        return padded, (*outs, *[None] * (self._stored - len(outs)))

    def _as_shown(self, result: Result, stored: Tensor) -> Tensor:
        if self._groups:
            return stored.flatten(self._channel_axis - 1, self._channel_axis)
        return stored.squeeze(result.axes) if result.is_squeezed else stored

    def as_stored(self, result: Result, tensor: Tensor) -> Tensor:
        """A view of a result, or of its gradient, in the shape that the kernel has for it."""
        if self._groups:
            return self.in_groups(tensor)
        if result.is_squeezed:
            return functools.reduce(Tensor.unsqueeze, reversed(result.axes), tensor)
        return self.padding.inside(tensor) if self.padding else tensor

    def in_groups(self, tensor: Tensor) -> Tensor:
        return tensor.view(self._split(tensor.shape))

    def _split(self, shape: Sequence[int]) -> Shape:
        assert self._groups
        before, (channels, *after) = shape[: self._channel_axis], shape[self._channel_axis :]
        groups = (self._groups, channels // self._groups) if channels > 1 else (1, 1)
        return (*before, *groups, *after)


def is_frozen(value: Tensor) -> bool:
    """Whether it was made in inference mode, which is now off. Example values do not tell this."""
    return value.is_inference() and not torch.is_inference_mode_enabled()
