"""The formulas that each framework's tests run. `make stress` adds the less telling ones."""

import pytest

from testkit import norms

_QUICK = (norms.norm_and_rope, norms.batch_norm, norms.uneven, norms.gated_after_a_norm)

each_case = pytest.mark.parametrize(
    "formula",
    [
        pytest.param(each, id=each.__name__, marks=() if each in _QUICK else pytest.mark.slow)
        for each in norms.CASES
    ],
)
