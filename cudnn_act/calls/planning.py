"""The one cache: from the description of a call to its runner, its recipe or its trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from cudnn_act.arrays.base import Spec
from cudnn_act.calls.arguments import Arguments, Description
from cudnn_act.calls.call import Call, Request
from cudnn_act.calls.definition import Definition
from cudnn_act.calls.trace import Constant, Selected, Trace, Variant
from cudnn_act.formula.graph import NeedsConstant
from cudnn_act.support.caches import BUILDING, Memo
from cudnn_act.support.sizes import generalise

T = TypeVar("T")

#: Enough for the forward and the backward pass at each of two thousand sequence lengths.
CAPACITY = 4096
#: Generalising takes several times as long as planning, so erratic shapes get only so much of it.
_MOST_GENERALISED = 16


class Key(NamedTuple):
    """All that a plan depends on."""

    planner: Callable[[Call], object]
    request: Request
    #: The numbers that select a variant of the formula, such as an axis.
    selected: Selected
    described: tuple[Description, ...]


class _Selecting(NamedTuple):
    """Cached in place of a plan: look again, with the values of these numbers in the key."""

    slots: tuple[int, ...]


class PlanCache:
    """What has been planned for one definition."""

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._traces: Memo[Variant, Trace] = Memo(64)
        #: By ``Key``, whatever its planner has returned.
        self._plans: Memo[tuple[object, ...], Any] = Memo(CAPACITY)
        #: By a key without its arrays' sizes and strides.
        self._families: Memo[tuple[object, ...], _ShapeFamily] = Memo(256)

    def find(self, planner: Callable[[Call], T], request: Request, arguments: Arguments) -> T:
        selected: Selected = ()
        described = tuple(arguments.described)
        # A plain tuple equals the `Key` with the same fields, and is several times quicker to make.
        key = planner, request, selected, described
        found = self._plans.get(key) or self._plan(tuple.__new__(Key, key))
        while type(found) is _Selecting:
            numbers = ((slot, arguments.numbers[slot]) for slot in found.slots)
            selected += tuple([(slot, Constant(repr(n), n)) for slot, n in numbers])
            key = planner, request, selected, described
            found = self._plans.get(key) or self._plan(tuple.__new__(Key, key))
        plan: T = found
        return plan

    def clear(self) -> None:
        self._plans.clear()
        self._families.clear()

    def _plan(self, key: Key) -> Any:
        sizeless: list[object] = [key.planner, key.request, key.selected]
        sizes: list[int] = []
        for each in key.described:
            if type(each) is Spec:
                sizes += each.shape + each.strides
                sizeless.append((each.library, each.device, each.dtype, len(each.shape)))
            else:
                sizeless.append(each)
        family = self._families.get(tuple(sizeless))
        if family is None or (plan := family.repeat(sizes)) is None:
            with BUILDING:
                if family is None:
                    family = self._families.remember(tuple(sizeless), _ShapeFamily(key, sizes))
                plan = family.plan(self._run_planner, sizes)
        return self._plans.remember(key, plan)

    def _run_planner(self, key: Key) -> object:
        try:
            call = Call(self._definition, self._trace, key.request, key.selected, key.described)
        except NeedsConstant as signal:
            return _Selecting(tuple(sorted(signal.slots)))
        return key.planner(call)

    def _trace(self, variant: Variant) -> Trace:
        found = self._traces.get(variant)
        return found or self._traces.remember(variant, Trace(self._definition, variant))


class _ShapeFamily:
    """The calls that differ only in their arrays' sizes and strides.

    The first is simply planned. For the second, ``generalise`` turns the planner into a short
    function of the sizes that have varied. Later shapes cost only that function's arithmetic.
    """

    def __init__(self, key: Key, sizes: list[int]) -> None:
        self._key, self._first = key, sizes
        self._varying = [False] * len(sizes)
        self._generalised: tuple[Callable[[Sequence[int]], object], ...] = ()
        self._misses = 0

    def repeat(self, sizes: list[int]) -> object:
        for planner in self._generalised:
            if (plan := planner(sizes)) is not None:
                return plan
        return None

    def plan(self, planner: Callable[[Key], object], sizes: list[int]) -> object:
        def compute(sizes: list[int]) -> object:
            return planner(_with_sizes(self._key, sizes))

        seen = zip(self._varying, self._first, sizes, strict=True)
        self._varying = [varies or first != size for varies, first, size in seen]
        self._misses += 1
        if sizes == self._first or (
            self._misses > _MOST_GENERALISED and self._misses % _MOST_GENERALISED
        ):
            return compute(sizes)
        self._generalised = (generalise(compute, sizes, self._varying), *self._generalised)[
            :_MOST_GENERALISED
        ]
        return self._generalised[0](sizes)


def _with_sizes(key: Key, sizes: list[int]) -> Key:
    remaining = iter(sizes)

    def resized(spec: Spec) -> Spec:
        shape, strides = (tuple(next(remaining) for _ in spec.shape) for _ in range(2))
        return spec._replace(shape=shape, strides=strides)

    described = (resized(each) if type(each) is Spec else each for each in key.described)
    return key._replace(described=tuple(described))
