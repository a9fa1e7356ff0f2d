"""Staging a broadcast input in far less room than its tile.

A kernel reads such an input through a table, which gives each vector's offset in the buffer. So a
pattern that repeats, as channels do in NHWC, is staged little more than once. A run of one value,
as over an NCHW plane, is cut to one vector: a window that starts inside it ends in the next run,
just as the tile's vector does at the end of a plane.

    tile    aaaa aabb bbbb cccc     buffer  aaaabbbbcccc     table  0 2 4 8
"""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Sequence

import numpy as np

from cudnn_act.backends.cpu.kernel import MAX_STEP
from cudnn_act.support.sizes import Shape, ceil_div


def shrink(extents: Sequence[int], strides: Sequence[int], width: int) -> list[int]:
    """The extents to stage, for loads of ``width`` elements. Both describe a tile's axes."""
    staged = list(extents)
    if strides[-1] == 0:
        staged[-1] = min(extents[-1], width)
    if strides[0] == 0 and len(extents) > 1:
        staged[0] = min(extents[0], 1 + ceil_div(width - 1, math.prod(staged[1:])))
    return staged


def table(extents: Shape, staged: Shape, lanes: int) -> array.array[int]:
    """The offset for every ``lanes``-th element of a tile, and more for a padded tail."""
    if len(extents) > 1 and staged[0] < extents[0]:
        # More repeats of a pattern only add entries, so many sequence lengths share one table.
        extents = (1 << (extents[0] - 1).bit_length(), *extents[1:])
    return _table(extents, staged, lanes)


@functools.lru_cache(maxsize=256)
def _table(extents: Shape, staged: Shape, lanes: int) -> array.array[int]:
    starts = np.arange(0, math.prod(extents), lanes)
    if len(extents) > 1 and staged[0] < extents[0]:
        starts %= math.prod(extents[1:])
    row, column = np.divmod(starts, extents[-1])
    offsets = np.zeros(len(starts) + MAX_STEP // lanes, np.uint16)
    offsets[: len(starts)] = row * staged[-1] + np.maximum(column - extents[-1] + staged[-1], 0)
    return array.array("H", offsets.tobytes())
