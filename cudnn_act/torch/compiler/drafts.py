"""Writing a region's steps out as statements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from cudnn_act.arrays import torch_tensors
from cudnn_act.support.dtypes import DType
from cudnn_act.torch.compiler import patterns
from cudnn_act.torch.compiler.metadata import elements, example
from cudnn_act.torch.compiler.region_formula import Ref, Statement
from cudnn_act.torch.compiler.regions import Region
from cudnn_act.torch.compiler.rowwise import ROWS
from cudnn_act.torch.compiler.simplifying import AUTOCAST
from cudnn_act.torch.compiler.steps import Step

#: On a CPU, torch rounds a number to the tensor's dtype before it does these.
_ROUNDING_NUMBERS = ("add", "sub", "rsub", "pow")


class Draft:
    """A region's statements, and what the graph tells about their values, which are numbered."""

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
        found, self.recovered = patterns.recovered(
            list(self.statements.values()), len(args), tolerance
        )
        self.statements = dict(zip(self.statements, found, strict=True))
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
        if self.is_statistic(number):
            return 1
        tensors = set(self.statements[number].operands) - self.scalars
        return max(map(self.elements, tensors))

    @property
    def scalars(self) -> set[int]:
        """The arguments that are numbers."""
        return {self.numbers[node] for node in self.region.numbers}

    def step(self, number: int) -> Step | None:
        """The step that gives a statement's value. None for the statements inside a norm."""
        return self.region.analysis.steps[self.nodes[number]] if number in self.nodes else None

    def is_statistic(self, number: int) -> bool:
        row = ROWS.get(self.statements[number].name)
        return bool(row and row.is_statistic)

    def _add(self, step: Step) -> int:
        if step.is_alias:
            return self.numbers[step.tensors[0]]
        if not step.rows:
            statement = self._rounding(step, self._statement(*step.call[:3]))
            shared = (n for n, node in self.nodes.items() if AUTOCAST in node.meta)
            twin = next((n for n in shared if self.statements.get(n) == statement), None)
            return twin if twin and AUTOCAST in step.node.meta else self._append(statement)
        last: int = step.rows.statements(self._emit, *step.rows.args).number
        self.statements[last] = self._rounding(step, self.statements[last])
        return last

    def _emit(self, name: str, *args: object) -> Ref:
        statement = self._statement(name, args, {})
        number = self._append(statement)
        if name == "moving_average":
            self.updates[statement.operands[0]] = number
        return Ref(number)

    def _append(self, statement: Statement) -> int:
        number = len(self.args) + len(self.statements)
        self.statements[number] = statement
        return number

    def _statement(self, name: str, args: Sequence[object], kwargs: dict[str, Any]) -> Statement:
        def operand(given: object) -> object:
            return Ref(self.numbers[given]) if isinstance(given, Node) else given

        return Statement(name, tuple(map(operand, args)), {k: operand(kwargs[k]) for k in kwargs})

    def _rounding(self, step: Step, statement: Statement) -> Statement:
        name, row = statement.name, ROWS.get(statement.name)
        dtype = DType(str(step.dtype).removeprefix("torch."))
        narrow = dtype if dtype.size == 2 else None
        on_cpu = example(step.node).is_cpu
        as_eager = self._eager_rounding or step.node in self.region.analysis.rounded
        also = as_eager and name in _ROUNDING_NUMBERS and on_cpu
        return statement._replace(
            before=narrow if (row and row.is_exact) or also else None,
            after=narrow if as_eager or name == "cast" else None,
            # Only a CPU's threshold compares with the exact number.
            rounds_numbers=name != "threshold" or not on_cpu,
        )
