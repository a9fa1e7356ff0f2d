"""Writing a region's steps out as statements."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

import torch
from torch.fx import Node

from cudnn_act.arrays import torch_tensors
from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler.cut import patterns
from cudnn_act.torch.compiler.functions.entry import Entry, Family, Ref, Statement
from cudnn_act.torch.compiler.functions.table import ENTRIES
from cudnn_act.torch.compiler.group.regions import Region
from cudnn_act.torch.compiler.group.steps import Step
from cudnn_act.torch.compiler.metadata import elements, example
from cudnn_act.torch.compiler.normalise.simplifying import AUTOCAST


class Draft:
    """A region's statements, and what the graph tells about their values.

    Values go by numbers. The arguments come first, and then the result of each statement.
    """

    def __init__(self, region: Region, args: Sequence[Node], eager_rounding: bool) -> None:
        self.region, self.args, self._eager_rounding = region, args, eager_rounding
        self._is_wide = any(step.dtype is torch.float64 for step in region.steps)
        self.statements: dict[int, Statement] = {}
        #: Each node's value, and the node of each value but those inside a norm.
        self.numbers = {node: number for number, node in enumerate(args)}
        self.nodes = dict(enumerate(args))
        #: For each running statistic among the arguments, the value that replaces it.
        self.updates: dict[int, int] = {}
        for step in region.steps:
            self.numbers[step.node] = self._add(step)
            self.nodes.setdefault(self.numbers[step.node], step.node)
        tolerance = 1e-15 if self._is_wide else 1e-7
        #: The names of the activations that the statements spelled out.
        self.recovered = patterns.recover(self.statements, tolerance)
        self.results = [self.numbers[node] for node in region.results]
        # Ops outside the region see a result as it is stored, so those inside must too.
        read = {number for each in self.statements.values() for number in each.operands}
        for number in read.intersection(self.results):
            if self.dtype(number).size == 2:
                self.statements[number] = self.statements[number]._replace(after=self.dtype(number))

    def dtype(self, number: int) -> DType:
        if number in self.nodes:
            return torch_tensors.dtype_of(example(self.nodes[number]))
        return DType.FLOAT64 if self._is_wide else DType.FLOAT32

    def elements(self, number: int) -> int:
        """How many it takes to store a statement's value. A norm's statistics count as one."""
        if not self.region.rowwise:
            return elements(self.region.largest)
        if number in self.nodes:
            return elements(self.nodes[number])
        if self.entry(number).is_statistic:
            return 1
        tensors = set(self.statements[number].operands) - self.scalars
        return max(map(self.elements, tensors))

    @property
    def scalars(self) -> set[int]:
        """The arguments that are numbers."""
        return {self.numbers[node] for node in self.region.scalars}

    def step(self, number: int) -> Step | None:
        """The step that gives a statement's value. None for the statements inside a norm."""
        return self.region.analysis.steps[self.nodes[number]] if number in self.nodes else None

    def typed(self, numbers: Sequence[int]) -> list[tuple[int, DType]]:
        return [(number, self.dtype(number)) for number in numbers]

    def entry(self, number: int) -> Entry:
        return ENTRIES[self.statements[number].name]

    def _add(self, step: Step) -> int:
        """Append a step's statements, with numbers in place of their operands. Gives its value."""
        if step.is_alias:
            return self.numbers[step.tensors[0]]
        start = len(self.args) + len(self.statements)

        def operand(given: object) -> object:
            if isinstance(given, Ref):
                return Ref(start + given.number)
            return Ref(self.numbers[given]) if isinstance(given, Node) else given

        new = [
            Statement(name, tuple(map(operand, args)), {k: operand(v) for k, v in kwargs.items()})
            for name, args, kwargs, *_ in step.statements
        ]
        new[-1] = self._rounding(step, new[-1])
        if AUTOCAST in step.node.meta:  # autocast's casts of one value share their memory
            casts = (n for n, node in self.nodes.items() if AUTOCAST in node.meta)
            if same := next((n for n in casts if self.statements.get(n) == new[-1]), None):
                return same
        self.statements.update(enumerate(new, start))
        self.updates |= {self.numbers[old]: start + ref.number for old, ref in step.updates.items()}
        return start + len(new) - 1

    def _rounding(self, step: Step, statement: Statement) -> Statement:
        entry, dtype = ENTRIES[statement.name], DType(str(step.dtype).removeprefix("torch."))
        if dtype.size != 2:
            return statement
        as_eager = self._eager_rounding or step.node in self.region.analysis.rounded
        rounds_numbers = entry.is_exact
        if example(step.node).is_cpu and entry.cpu_rounds_numbers is not None:
            rounds_numbers = entry.cpu_rounds_numbers
        return statement._replace(
            before=dtype if entry.is_exact or (as_eager and rounds_numbers) else None,
            after=dtype if as_eager or entry.family is Family.CAST else None,
            rounds_numbers=rounds_numbers,
        )


def ancestry(
    statements: Mapping[int, Statement], numbers: Iterable[int], given: Container[int] = ()
) -> list[int]:
    """These values and all that they depend on, looking no further than those ``given``."""
    found = set(numbers)
    for number in reversed(list(statements)):
        if number in found and number not in given:
            found.update(statements[number].operands)
    return sorted(found)
