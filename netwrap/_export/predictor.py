"""A module with its task's head, and the names of the tensors that go in and out."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._model.copying import copy_instance
from netwrap._model.inference import is_cache
from netwrap._model.model import Model
from netwrap._model.modes import IN_PREDICTION, DropoutSwitch
from netwrap._tasks.outputs import with_row_axis
from netwrap._utils.nested import PerRow, map_tensors
from netwrap._utils.types import Nested


class Predictor(nn.Module):
    """A copy of a model's `module`, followed by what `method` makes of its output."""

    switches_dropout = False

    def __init__(self, model: Model, method: str) -> None:
        super().__init__()
        module = model.components["module"]
        with model.lock.exclusive():
            on_cpu = copy_instance(module, to_cpu=True)  # shares the tensors that are on the CPU
            self.module = copy_instance(on_cpu)
        self.task = copy.deepcopy(model.task)
        self.method = method
        self.cpu()  # TorchScript is copied on its device
        self.eval()
        # `predict` turns off a dropout that ignores eval mode, so this must too.
        self.switches_dropout = IN_PREDICTION.may_need_switch(module, model.config.params)

    def forward(self, *args: Nested, **kwargs: Nested) -> Nested:
        switch = DropoutSwitch(on=False) if self.switches_dropout else contextlib.nullcontext()
        with switch:
            output = self.module(*args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if tensors and tensors[0].shape[:1] == (1,):  # a `squeeze()` may have dropped the row axis
            output = map_tensors(with_row_axis, output)
        return self.task.head(output, self.method)


def is_container(data: object) -> bool:
    """Tell whether a module would get the entries of `data` as several arguments."""
    is_one_argument = isinstance(data, PackedSequence | PerRow)
    return isinstance(data, Mapping | list | tuple) and not is_one_argument


def plain(data: Nested) -> Nested:
    """Turn all containers into dicts and tuples, which a file holds without their library."""
    if is_cache(data):  # `predict` drops it too
        return None
    if is_container(data):
        if isinstance(data, Mapping):
            return {key: plain(value) for key, value in data.items()}
        return tuple(plain(value) for value in data)
    if dataclasses.is_dataclass(data):
        return plain(vars(data))
    return data


def named_leaves(data: Nested, stem: str, is_top: bool = True) -> dict[str, Nested]:
    """Name the leaves of `plain` data: `stem` alone, `stem_0`, `key`, `key_0` and so on."""
    if data is None:
        return {}
    if not is_container(data):
        return {stem: data}
    items = data.items() if isinstance(data, dict) else enumerate(data)
    found: dict[str, Nested] = {}
    for key, value in items:
        name = key if is_top and isinstance(key, str) else f"{stem}_{key}"
        found |= named_leaves(value, name, is_top=False)
    return found
