"""Finding a model's blocks by its structure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from torch import nn

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential
#: Each calls the one model that it holds.
WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


def trunk_of(module: nn.Module) -> Iterator[nn.Module]:
    """The modules from here down that contain blocks, or that only hold other modules."""
    members = _members(module)
    counts = Counter(map(structure_of, members))
    # A member that is unlike the others and has repeated members of its own is a stage of blocks.
    blocks = [m for m in members if counts[structure_of(m)] > 1 or not _has_repetition(m)]
    others = [child for child in module.children() if child not in blocks]
    below = [each for child in others for each in trunk_of(child)]
    yield from below
    if blocks or below or isinstance(module, WRAPPERS):
        yield module


def _members(module: nn.Module) -> list[nn.Module]:
    """The children of a container that may be blocks. Only a ``ModuleList`` may have just one."""
    if not isinstance(module, _CONTAINERS):
        return []
    members = [child for child in module.children() if is_composite(child) and has_forward(child)]
    counts = Counter(map(type, members))
    return [m for m in members if counts[type(m)] > 1 or isinstance(module, nn.ModuleList)]


def _has_repetition(module: nn.Module) -> bool:
    """Whether some container in it has a member twice.

    The members of a ``Sequential`` must be equal, and not only of one class. Otherwise they are the
    parts of one block, as the three convolutions of a ResNet's bottleneck are.
    """
    for each in module.modules():
        kind_of = structure_of if isinstance(each, nn.Sequential) else type
        kinds = [kind_of(member) for member in _members(each)]
        if len(set(kinds)) < len(kinds):
            return True
    return False


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def is_composite(module: nn.Module) -> bool:
    """Whether it has weights, and is more than one of torch's layers, such as ``nn.Linear``."""
    is_layer = type(module).__module__.startswith("torch.nn.") and not list(module.children())
    has_weights = next(module.parameters(), None) is not None
    return has_weights and not is_layer and not isinstance(module, torch.jit.ScriptModule)


def structure_of(module: nn.Module) -> Hashable:
    """Equal for modules that are made of the same classes, with weights of the same shapes."""
    shapes = (weight.shape for weight in module.parameters() if not nn.parameter.is_lazy(weight))
    return *map(type, module.modules()), *shapes
