"""Putting a region's call together, from its statements, its cut and the place of its results."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from cudnn_act.calls.arguments import Abstract
from cudnn_act.calls.operation import Operation
from cudnn_act.formula.reductions import Axes
from cudnn_act.support.dtypes import DType
from cudnn_act.support.sizes import Shape
from cudnn_act.torch.compiler import launchers, log, placing, saving, tracking
from cudnn_act.torch.compiler.drafts import Draft
from cudnn_act.torch.compiler.launchers import Launcher, Padding, Result
from cudnn_act.torch.compiler.metadata import example, hints, same_shape
from cudnn_act.torch.compiler.region_formula import Body, operation_of
from cudnn_act.torch.compiler.regions import Region
from cudnn_act.torch.compiler.saving import Cut
from cudnn_act.torch.profiling import profiled


def launcher(
    draft: Draft, cut: Cut | None, first: Node, overwrites: bool, padding: Padding | None
) -> Launcher | str:
    """The call, or the reason why there is none.

    The results have the memory order of ``first`` where torch's have it, and else are row-major.
    """
    region, args = draft.region, draft.args
    saved = {n: draft.dtype(n) for n in (cut.saved if cut else ()) if n in draft.statements}
    body = Body(
        log.names(region.shown),
        draft.statements,
        draft.dtype(args.index(first)),
        saved,
        cut.by_result if cut else (),
    )
    stored = list(dict.fromkeys([*draft.results, *saved, *draft.updates.values()]))
    leading = sum(example(node).is_floating_point() for node in args[: args.index(first)])
    operation = operation_of(body, range(len(args)), _typed(draft, stored), leading)
    if objection := _objection(draft, operation, stored):
        return objection

    if padding:
        like = example(region.results[0])
        model = next(n for n, node in enumerate(args) if same_shape(example(node), like))
        kernel = launchers.padded(operation, len(stored), padding, model)
    elif overwrites:
        kernel = launchers.overwriting(operation, len(stored))
    elif placing.sets_order(first, region):
        kernel = launchers.allocating(operation)
    else:
        outs = {
            n: _row_major(region, node)
            for n, node in zip(draft.results, region.results, strict=True)
        }
        kernel = launchers.row_major(operation, args.index(first), [*outs.values()], len(stored))
    if draft.updates:
        kernel = launchers.updating(kernel, {n: stored.index(v) for n, v in draft.updates.items()})
    kernel = profiled(body.name, kernel)
    places = map(stored.index, draft.results)
    results = [_result(draft, *each, padding) for each in zip(region.results, places, strict=True)]
    if cut:
        kernel = _tracking(draft, cut, body, kernel, stored, results, padding)
    elif stored != draft.results or any(result.shown for result in results):
        kernel = launchers.selecting(kernel, results)
    if not region.groups:
        return kernel
    split = {draft.numbers[node] for node in region.tensors if _is_split(region, node)}
    return launchers.grouping(kernel, region.groups, _channel_axis(region), split)


def _typed(draft: Draft, numbers: Sequence[int]) -> list[tuple[int, DType]]:
    return [(number, draft.dtype(number)) for number in numbers]


def _row_major(region: Region, result: Node) -> tuple[torch.dtype, Axes]:
    is_whole = same_shape(example(result), example(region.largest))
    return example(result).dtype, () if is_whole else region.rowwise[0].axes


def _objection(draft: Draft, operation: Operation, stored: Sequence[int]) -> str | None:
    region = draft.region
    abstract = tuple(
        Abstract(_grouped(region, node, hints(example(node).shape)), draft.dtype(number))
        if node in region.tensors
        else 1.0
        for number, node in enumerate(draft.args)
    )
    try:
        operation.check(abstract)
        shapes = operation.infer(abstract).shapes
    except (TypeError, ValueError) as error:
        return f"no kernel takes its arguments ({error})"
    for node, number in zip(region.results, draft.results, strict=True):
        wanted = _grouped(region, node, placing.kernels_shape(region, node))
        if shapes[stored.index(number)] != wanted:
            return "its result has another shape than its arguments broadcast to"
    return None


def _channel_axis(region: Region) -> int:
    return 1 - int(example(region.largest).ndim)


def _is_split(region: Region, node: Node) -> bool:
    has_channels = example(node).ndim >= -_channel_axis(region)
    return bool(region.groups) and has_channels and node not in region.parameters


def _grouped(region: Region, node: Node, shape: Shape) -> Shape:
    """The shape that the kernel sees. With a group norm, it has two axes for the channels."""
    if not (region.groups and _is_split(region, node)):
        return shape
    return launchers.split_shape(region.groups, _channel_axis(region), shape)


def _result(draft: Draft, node: Node, place: int, padding: Padding | None) -> Result:
    region, step = draft.region, draft.region.analysis.steps[node]
    if region.groups:
        axis = _channel_axis(region)
        as_stored = functools.partial(launchers.split, region.groups, axis)
        return Result(place, lambda y: y.flatten(axis - 1, axis), as_stored)
    if step.is_squeezed:
        axes = step.axes

        def unsqueezed(dy: Tensor) -> Tensor:
            return functools.reduce(Tensor.unsqueeze, reversed(axes), dy)

        return Result(place, lambda y: y.squeeze(axes), unsqueezed)
    return Result(place, None, padding.inside if padding else None)


def _tracking(
    draft: Draft,
    cut: Cut,
    body: Body,
    kernel: Launcher,
    stored: Sequence[int],
    results: Sequence[Result],
    padding: Padding | None,
) -> Launcher:
    name, region, arguments = body.name, draft.region, range(len(draft.args))
    given = [*arguments, *body.saved]
    gradient = operation_of(body, given, _typed(draft, draft.results), is_differentiated=True)

    def recipe(result: int) -> tracking.Recipe:
        used = body.ancestry([result], cut.saved)
        sources = [n for n in used if n in cut.saved or n in draft.scalars]
        place, operation = (
            draft.results.index(result),
            operation_of(body, sources, _typed(draft, [result])),
        )
        fill = profiled(
            f"{name} (recomputed)", launchers.filling(operation, results[place], padding)
        )
        return tracking.Recipe(place, fill, list(map(given.index, sources)))

    def is_hookable(result: Node) -> bool:
        return result in region.may_go_unused and region.may_be_hooked(result)

    unsaved = (n for n in arguments if n not in cut.saved and n not in draft.scalars)
    reached = [saving.tracked(draft, [result]) for result in draft.results]
    plan = tracking.Tracked(
        kernel,
        results,
        padding,
        [n for n in cut.saved if n in arguments],
        cut.copied,
        cut.curved,
        [n for n, node in enumerate(region.results) if is_hookable(node)],
        list(map(stored.index, body.saved)),
        zlib.crc32(f"{name} {cut.saved}".encode()),
        {n: tracking.blank(example(draft.args[n])) for n in unsaved},
        gradient,
        profiled(f"{name} (backward)", gradient.backward),
        [sum(1 << place for place, each in enumerate(reached) if n in each) for n in arguments],
        *saving.shared_gradients(draft, padding is not None),
        list(map(recipe, cut.consumers)),
    )
    return tracking.launcher(plan)
