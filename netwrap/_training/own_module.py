"""Catching the slips in a user's own module that train a poor model without any error."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._model.inference import call
from netwrap._model.model import Model
from netwrap._model.probing import is_plain_mlp
from netwrap._model.trials import ignoring_faults, undisturbed
from netwrap._tasks.loss import main_output
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves, map_tensors


def check_own_module(model: Model, output: Any, batch: Batch) -> None:
    """Warn of weights that nothing trains, and of rows that a layer takes for a sequence."""
    module = model.components["module"]
    if output is None or is_plain_mlp(module):
        return
    known = {id(p) for part in model.modules.values() for p in part.parameters()}
    if shapes := [tuple(p.shape) for p in _weights_behind(output) if id(p) not in known]:
        warn(
            f"The output depends on weights of shape {shapes[0]} that are not among the module's "
            "parameters(), so they are never trained. Make layers in __init__, and hold them in an "
            "nn.ModuleList or nn.ModuleDict, not in a list or dict. If they are meant to stay as "
            "they are, call their requires_grad_(False)."
        )
    # In the order given, rows may well be the steps of one sequence.
    if model.config.shuffle and (names := _running_over_rows(model, batch)):
        warn(
            f"The layer {names[0]!r} takes the rows of a batch for the steps of one sequence, so "
            "each prediction depends on the rows around it. Give it batch_first=True and an input "
            "of shape (rows, time, features). If the rows are one sequence, set shuffle=False."
        )


def _weights_behind(output: Any) -> Iterator[nn.Parameter]:
    nodes = [x.grad_fn for x in leaves(output) if torch.is_tensor(x) and x.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if isinstance(weight := getattr(node, "variable", None), nn.Parameter):
            yield weight
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


def _running_over_rows(model: Model, batch: Batch) -> list[str]:
    """Name the layers whose sequences are as long as the batch, for two sizes of it."""
    module, X = model.components["module"], model.task.module_input(batch)
    kinds, device = nn.RNNBase | nn.MultiheadAttention, model.runtime.device
    names = {layer: name for name, layer in module.named_modules() if isinstance(layer, kinds)}
    lengths: dict[nn.Module, int] = {}

    def note(layer: Any, args: tuple[Any, ...]) -> None:
        # Attention mixes its keys, not its queries.
        for x in filter(torch.is_tensor, args[:1] if isinstance(layer, nn.RNNBase) else args[1:2]):
            lengths[layer] = x.size(int(layer.batch_first and x.ndim == 3))

    for n_rows in (batch.n_rows, batch.n_rows - 1):
        if not names:
            break
        lengths.clear()
        with ignoring_faults(), undisturbed([module], device), contextlib.ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(note))
            output = call(module, map_tensors(lambda x: x[:n_rows].clone(), X))  # noqa: B023
            if len(main_output(output)) != n_rows:  # the input has its time axis first
                return []
        names = {layer: name for layer, name in names.items() if lengths.get(layer) == n_rows}
    return list(names.values())
