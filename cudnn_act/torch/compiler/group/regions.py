"""Grouping steps into regions. Each runs as one kernel, in the place of its last step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from cudnn_act.torch.compiler.functions.entry import Effect
from cudnn_act.torch.compiler.group.backward_passes import BackwardPasses
from cudnn_act.torch.compiler.group.steps import Step
from cudnn_act.torch.compiler.metadata import elements, example, hints, laid_out_alike, same_shape

#: Compile time grows faster than a kernel's length, and a gradient has two operands per tensor.
_MOST_STEPS, _MOST_TENSORS = 48, 24
#: A row kernel holds 12 reductions. A norm needs three, and two more for its gradient.
_MOST_REDUCING_STEPS = 3


class Region:
    def __init__(self, passes: BackwardPasses, steps: Iterable[Step]) -> None:
        self._passes = passes
        self.analysis = analysis = passes.analysis
        self.steps = sorted(steps, key=lambda step: analysis.position[step.node])
        self.nodes = {step.node for step in self.steps}
        self.last = self.steps[-1].node
        #: The steps that do any work.
        self.computed = [step for step in self.steps if not step.is_alias]
        #: What it takes from outside, and what it has to store.
        self.tensors = self._outside(node for step in self.steps for node in step.tensors)
        self.scalars = self._outside(node for step in self.steps for node in step.scalars)
        self.results = [
            step.node for step in self.steps if not step.node.users.keys() <= self.nodes
        ]
        #: The steps that reduce or rotate.
        self.rowwise = [step for step in self.steps if step.axes]

    @functools.cached_property
    def others(self) -> list[Node]:
        """The inputs that only torch's own ops read, such as ``y`` in ``x.type_as(y)``."""
        given = self._outside(node for step in self.steps for node in step.node.all_input_nodes)
        return [node for node in given if node not in self.tensors and node not in self.scalars]

    @functools.cached_property
    def largest(self) -> Node:
        """A tensor that has the shape over which the kernel runs."""
        return max(self.rowwise[0].tensors, key=elements) if self.rowwise else self.last

    @property
    def groups(self) -> int | None:
        """The number of groups, if it has a group norm."""
        return next((step.groups for step in self.rowwise if step.groups), None)

    @property
    def parameters(self) -> list[Node]:
        return [node for step in self.rowwise for node in step.parameters]

    def _outside(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in dict.fromkeys(nodes) if node not in self.nodes]

    @functools.cached_property
    def needs_gradient(self) -> bool:
        return any(example(step.node).requires_grad for step in self.steps)

    @functools.cached_property
    def constants(self) -> list[Node]:
        """The inputs that require grad, but that torch's autograd joins to no result."""
        joined = set(self.results)
        for step in reversed(self.steps):
            if step.node in joined and example(step.node).dtype is not torch.bool:
                joined.update(step.tensors)
        return [node for node in self.tensors if example(node).requires_grad and node not in joined]

    @functools.cached_property
    def tracked(self) -> set[Node]:
        """The nodes that require grad. A later write can make an example value claim that too."""
        tracked = {node for node in self.tensors if example(node).requires_grad}
        for step in self.steps:
            if example(step.node).requires_grad and tracked.intersection(step.tensors):
                tracked.add(step.node)
        return tracked

    @functools.cached_property
    def may_go_unused(self) -> list[Node]:
        """The results that get no gradient in some backward pass which gives one to another."""
        return [node for node in self.results if self._passes.may_go_unused(node, self.results)]

    @property
    def shown(self) -> list[Node]:
        """The nodes by which the log and the profiler know it."""
        return [step.node for step in self.computed]

    def split(self) -> list[Region]:
        """Smaller regions to try in its place: those of all steps but the last, and the last."""
        *rest, last = self.steps
        if not rest:
            return []
        # Grouping anew takes quadratic time, and a last step with one input leaves the rest whole.
        whole = Region(self._passes, rest)
        is_whole = len(self.nodes.intersection(last.tensors)) == 1 and whole.is_possible()
        first = [whole] if is_whole else regions(self._passes, rest)
        return first + regions(self._passes, [last])

    def is_possible(self) -> bool:
        """Whether one kernel in the last step's place has the effect of them all."""
        wide = {s.dtype is torch.float64 for s in self.steps if s.dtype is not torch.bool}
        return (
            len(self.steps) <= _MOST_STEPS
            and len(self.tensors) + len(self.results) <= _MOST_TENSORS
            and len(wide) <= 1
            and self._has_one_kind_of_row()
            and all(map(self._can_store, self.results))
            and self._can_wait()
            and self._may_share_a_node()
        )

    def _may_share_a_node(self) -> bool:
        if not self.may_go_unused:
            return True
        inputs = [node for node in self.tensors if node in self.tracked - set(self.constants)]
        return self._passes.may_share_a_node(self.nodes, inputs)

    def _has_one_kind_of_row(self) -> bool:
        """Reductions share a kernel if they run along the same axes of the same shape."""
        if not self.rowwise:
            return True
        kinds = {(hints(example(s.tensors[0]).shape), s.axes, s.groups) for s in self.rowwise}
        ends = (step.node for step in self.rowwise if step.is_squeezed)
        return (
            len(kinds) == 1
            and len(self.rowwise) <= _MOST_REDUCING_STEPS
            and all(self.nodes.isdisjoint(node.users) for node in ends)
            and (not self.groups or self._can_split_channels())
        )

    def _can_split_channels(self) -> bool:
        """A group norm's region sees two channel axes. So no other step may name an axis."""
        others = [step for step in self.steps if not step.axes]
        read = [step.tensors[0] for step in self.rowwise] + [n for s in others for n in s.tensors]
        parameters = set(self.parameters)
        return (
            not any(step.call.entry.has_channels for step in others)
            and parameters.isdisjoint(read)
            and parameters.isdisjoint(self.nodes)
        )

    def _has_a_kernels_shape(self, result: Node) -> bool:
        """Results have one shape and memory order. A statistic has length 1 along the rows."""
        value, whole = example(result), example(self.largest)
        if same_shape(value, whole) or not self.rowwise:
            last = next(
                v for v in (*map(example, self.results[::-1]), whole) if same_shape(v, whole)
            )
            return laid_out_alike(value, last)
        axes, shape = self.rowwise[0].axes, hints(whole.shape)
        reduced = tuple(1 if a in axes else n for a, n in enumerate(shape, -len(shape)))
        is_statistic = self.analysis.steps[result].is_squeezed or hints(value.shape) == reduced
        return is_statistic and not self.groups

    def _can_store(self, result: Node) -> bool:
        """A kernel's results share their node in autograd."""
        value = example(result)
        return (
            value.dtype is not torch.bool
            and not self.analysis.steps[result].is_alias  # it must be its input, and not a copy
            and self._has_a_kernels_shape(result)
            and (result in self.tracked) == (self.last in self.tracked)
            and not (value.requires_grad and self._hides_a_path_from(result))
        )

    def _hides_a_path_from(self, result: Node) -> bool:
        """Whether it is used inside the region, and outside by code that might add a hook to it.

        Such a hook would not see the part of the gradient that flows back within the kernel.
        """
        return not self.nodes.isdisjoint(result.users) and self.may_be_hooked(result)

    def may_be_hooked(self, result: Node) -> bool:
        """Whether the caller or unknown code gets this very tensor."""
        return any(
            self.analysis.effects[user] is Effect.UNKNOWN or example(user) is example(result)
            for user in self._outside(result.users)
        )

    def _can_wait(self) -> bool:
        """Whether nothing needs a result, or overwrites an input, before the last step."""
        analysis, end = self.analysis, self.analysis.position[self.last]
        if analysis.epoch[self.steps[0].node] != analysis.epoch[self.last]:
            return False
        readers = (user for node in self.results for user in node.users)
        writers = filter(None, map(analysis.overwriter.get, self.tensors))
        for step in self.rowwise:  # a batch norm's update is put off too
            later = range(analysis.position[step.node] + 1, end + 1)
            if any(
                analysis.position[user] in later for node in step.updates for user in node.users
            ):
                return False
        others = itertools.chain(readers, writers)
        return all(node in self.nodes or analysis.position[node] > end for node in others)


def regions(passes: BackwardPasses, steps: Sequence[Step]) -> list[Region]:
    """Walk backwards. Try to merge each step with all of its consumers' regions, then with each
    alone. If none fits one kernel, start a new region.
    """
    homes: dict[Node, Region] = {}
    for step in reversed(steps):
        users = list(dict.fromkeys(homes[user] for user in step.node.users if user in homes))
        choices = [users, *([each] for each in users if len(users) > 1), []]
        for joined in choices:
            region = Region(passes, [step, *(s for each in joined for s in each.steps)])
            if region.is_possible():
                homes |= dict.fromkeys(region.nodes, region)
                break
    return sorted(set(homes.values()), key=lambda region: passes.analysis.position[region.last])
