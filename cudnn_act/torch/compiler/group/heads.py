"""Finding the output head: the ``linear`` whose result is a loss's logits.

A model usually returns its logits too, so a scaling or a soft cap of them cannot be in the loss's
region. The head then takes over those ops, which here are its *finish*.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from cudnn_act.torch.compiler.effects import call_of, name_of
from cudnn_act.torch.compiler.functions.entry import Family
from cudnn_act.torch.compiler.group.regions import Region
from cudnn_act.torch.compiler.group.steps import Analysis
from cudnn_act.torch.compiler.metadata import (
    example,
    hints,
    is_alias,
    is_dense,
    is_row_major,
    requires_grad,
    same_shape,
)
from cudnn_act.torch.compiler.normalise import edits


class Finish(NamedTuple):
    """``outer * tanh(inner * (z + shift))``, or without ``outer`` only what is inside the tanh."""

    shift: Node | None = None
    inner: float = 1.0
    outer: float | None = None


class Head(NamedTuple):
    #: The ``linear``, and then the nodes of its finish. The last one gives the logits.
    nodes: list[Node]
    finish: Finish

    @property
    def logits(self) -> Node:
        return self.nodes[-1]

    @property
    def args(self) -> list[Node | None]:
        """The input, the weight, the bias and the shift."""
        return [*_operands(self.nodes[0]), self.finish.shift]


def _operands(linear: Node) -> list[Any]:
    call = call_of(linear)
    assert call
    return [call.argument(*each) for each in enumerate(("input", "weight", "bias"))]


def head_of(region: Region, *, eager_rounding: bool) -> Head | None:
    """For a region that ends in a loss, and whose gradient can be made for some classes alone."""
    analysis, loss = region.analysis, region.steps[-1]
    if not (
        loss.call.name == "row_losses"
        and (region.rowwise, region.results, loss.axes) == ([loss], [loss.node], (-1,))
        and not any(step.call.entry.has_channels for step in region.steps)
    ):
        return None
    whole = example(region.largest)
    for logits in region.tensors:
        if logits in region.tracked and same_shape(example(logits), whole):
            nodes = _back_to_a_linear(analysis, logits)
            is_rounded = eager_rounding or logits in analysis.rounded
            if nodes and (finish := _finish(analysis, nodes, is_rounded)):
                return Head(nodes, finish)
    return None


def _back_to_a_linear(analysis: Analysis, logits: Node) -> list[Node] | None:
    nodes = [logits]
    while name_of(nodes[0]) != "linear":
        if not (nodes[0] in analysis.steps or name_of(nodes[0]) == "contiguous"):
            return None
        given = [node for node in nodes[0].all_input_nodes if requires_grad(node)]
        if len(given) != 1 or not edits.only_feeds(given[0], nodes[0]):
            return None
        nodes.insert(0, given[0])
    product, whole = nodes[0], example(logits)
    (x, weight, bias), given = _operands(product), product.all_input_nodes
    is_usual = (
        all(map(is_dense, given))
        and example(x).ndim >= example(weight).ndim == 2
        and (bias is None or example(bias).ndim < 2)  # the head sums its gradient over all rows
        and all(same_shape(example(node), whole) and is_row_major(example(node)) for node in nodes)
        and analysis.epoch[product] == analysis.epoch[logits]
        and not any(map(analysis.is_reshaped, (*given, *nodes)))
    )
    return nodes if is_usual else None


def _finish(analysis: Analysis, nodes: Sequence[Node], is_rounded: bool) -> Finish | None:
    """None if the nodes after the product do anything else."""
    finish, product = Finish(), nodes[0]
    for before, node in itertools.pairwise(nodes):
        call, dtype = call_of(node), example(node).dtype
        assert call
        if is_alias(node) and not call.in_place:
            continue
        is_widening = dtype is torch.float32 and example(before).itemsize == 2
        if call.kwargs or call.in_place or not (dtype is example(before).dtype or is_widening):
            return None
        if call.entry.family is Family.CAST:
            continue
        if is_rounded and dtype.itemsize == 2:
            return None
        other = next((each for each in call.args if each is not before), None)
        while isinstance(other, Node) and edits.is_idle_cast(other):  # as to its own device
            other = other.all_input_nodes[0]
        is_factor = call.name == "mul" or (call.name == "div" and call.args[0] is before)
        if is_factor and isinstance(other, int | float) and 1e-6 < abs(other) < 1e6:
            factor = other if call.name == "mul" else 1 / other
            if finish.outer is None:
                finish = finish._replace(inner=finish.inner * factor)
            else:
                finish = finish._replace(outer=finish.outer * factor)
        elif call.name == "tanh" and finish.outer is None:
            finish = finish._replace(outer=1.0)
        elif call.name == "add" and finish == Finish() and _is_a_shift(analysis, other, product):
            finish = finish._replace(shift=other)
        else:
            return None
    return finish


def _is_a_shift(analysis: Analysis, given: object, product: Node) -> bool:
    """Whether it is a constant vector that is at hand when the product runs."""
    return (
        isinstance(given, Node)
        and is_dense(given)
        and example(given).is_floating_point()
        and example(given).dtype in (example(product).dtype, torch.float32)
        and set(hints(example(given).shape)[:-1]) <= {1}
        and example(given).device == example(product).device
        and analysis.position[given] < analysis.position[product]
    )
