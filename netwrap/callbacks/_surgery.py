"""Noticing that the user's code has changed a module's structure during a fit, as pruning does."""

from collections.abc import Collection

from netwrap._training.context import Context
from netwrap._utils.exports import is_own


def runs_users_code(ctx: Context) -> bool:
    """Tell whether a callback or subclass of the user's could change the modules between steps."""
    kinds = [ctx.estimator_type, *map(type, ctx.callbacks.values())]
    return not all(map(is_own, kinds))


def is_pruning_mask(name: str, names: Collection[str]) -> bool:
    """Tell a mask of `torch.nn.utils.prune`, which turns `w` into `w_orig` and `w_mask`."""
    return name.endswith("_mask") and name.removesuffix("mask") + "orig" in names


def structure(ctx: Context) -> dict[str, list[int]]:
    """Describe the modules by each parameter's shape, and by how much each pruning mask keeps."""
    found: dict[str, list[int]] = {}
    for component, module in ctx.modules.items():
        for name, parameter in module.named_parameters(component):
            found[name] = list(parameter.shape)
        for name, buffer in module.named_buffers(component):
            if is_pruning_mask(name, found):
                found[name] = [int(buffer.count_nonzero())]
    return found
