"""A module with its task's head, and the names of the tensors that go in and out."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._model.copying import copy_instance
from netwrap._model.dropout import IN_PREDICTION, DropoutSwitch
from netwrap._model.model import Model
from netwrap._tasks.shapes import with_row_axis
from netwrap._utils.nested import PerRow, map_tensors


class Predictor(nn.Module):
    """A copy of a model's `module`, followed by what `method` makes of its output."""

    switches_dropout = False

    def __init__(self, model: Model, method: str) -> None:
        super().__init__()
        with model.lock.exclusive():  # the first copy shares the tensors on the CPU
            self.module = copy_instance(copy_instance(model.components["module"], to_cpu=True))
        self.task, self.method = copy.deepcopy(model.task), method
        self.cpu().eval()  # TorchScript is copied on its device
        # `predict` turns off a dropout that ignores eval mode, so this must too.
        self.switches_dropout = IN_PREDICTION.may_need_switch(
            model.components["module"], model.config.params
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with DropoutSwitch(on=False) if self.switches_dropout else contextlib.nullcontext():
            output = self.module(*args, **kwargs)
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
        if first is not None and first.shape[:1] == (1,):
            output = map_tensors(with_row_axis, output)
        return self.task.head(output, self.method)


def is_container(data: Any) -> bool:
    """Tell whether a module would get the entries of `data` as several arguments."""
    is_one = isinstance(data, PackedSequence | PerRow)
    return isinstance(data, Mapping | list | tuple) and not is_one


def plain(data: Any) -> Any:
    """Turn all containers into dicts and tuples, which a file holds without their library."""
    if hasattr(data, "get_seq_length"):  # a language model's cache, which `predict` drops too
        return None
    if not is_container(data):
        return plain(vars(data)) if dataclasses.is_dataclass(data) else data
    if isinstance(data, Mapping):
        return {key: plain(value) for key, value in data.items()}
    return tuple(plain(value) for value in data)


def named(data: Any, stem: str, is_top: bool = True) -> dict[str, Any]:
    """Name the leaves of `plain` data: `stem` alone, `stem_0`, `key`, `key_0` and so on."""
    if not is_container(data):
        return {} if data is None else {stem: data}
    found: dict[str, Any] = {}
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        found |= named(value, key if is_top and isinstance(key, str) else f"{stem}_{key}", False)
    return found
