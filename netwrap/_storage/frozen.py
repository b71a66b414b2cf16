"""Frozen weights are left out of a file, and taken back from the net that loads it."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from netwrap._model import attributes
from netwrap._model.half import HALF
from netwrap._model.model import Model
from netwrap._storage.components import build_twin
from netwrap._storage.fingerprint import fingerprint
from netwrap._utils.nested import leaves, map_leaves
from netwrap._utils.types import State

_TAG = "__frozen__"
_MAY_HOLD_COPIES = ("attributes", "callbacks", "callback_attributes")  # entries of a file


class _Tensors(NamedTuple):
    """A model's tensors, by the tag that takes the place of each in a file."""

    tags: dict[tuple[str, str], str]  # by component and key in its `state_dict`
    weights: dict[tuple[str, str], torch.Tensor]  # likewise
    others: dict[str, torch.Tensor]  # by tag: those in attributes that equal no weight


def leave_out(model: Model, state: State, held_still: Collection[nn.Parameter]) -> None:
    """Put a tag in place of each frozen tensor that building the model again gives back.

    So a weight that was trained before it was frozen stays, as does a buffer that has moved.
    `held_still` are frozen by a callback, although they require gradients after the fit.
    """
    built = _find_tensors(build_twin(model, model.progress.seed))
    left_out = set(built.others)
    n_bytes = sum(tensor.nbytes for tensor in built.others.values())
    for name in state["components"]:
        stored = dict(state["components"][name])  # without the versions of the layers
        kept = _keys_to_keep(model, name, held_still)
        for key, value in stored.items():
            tag = built.tags.get((name, key))
            if tag is not None and key not in kept and tag == _tag(value):
                stored[key] = tag
                n_bytes += value.nbytes
                left_out.add(tag)
        state["components"][name] = stored
    state["frozen_bytes"] = n_bytes

    def shortened(leaf: object) -> object:
        tag = _tag(leaf)
        return tag if tag in left_out else leaf

    for name in _MAY_HOLD_COPIES:
        state[name] = map_leaves(shortened, state[name])


def _keys_to_keep(model: Model, name: str, held_still: Collection[nn.Parameter]) -> set[str]:
    if name not in model.modules:
        return set()
    keys = set()
    for key, parameter in model.modules[name].named_parameters(remove_duplicate=False):
        is_trained = parameter.requires_grad and parameter not in held_still
        # peft freezes a copy of a new head, which each process draws anew.
        if is_trained or ".original_module." in key:
            keys.add(key)
    return keys


def take_back(model: Model, state: State) -> tuple[State, list[str]]:
    """Fill in what was left out from `model`. Also name the tensors that it has otherwise."""
    _widen_as_stored(model, state)
    built = _find_tensors(model)
    wrong = []
    state = {**state, "components": dict(state["components"])}
    for name, stored in state["components"].items():
        weights = model.components[name].state_dict()  # it has the versions of the layers
        weights.clear()
        for key, value in stored.items():
            if not _is_tag(value):
                weights[key] = value
            elif value == built.tags.get((name, key)):
                weights[key] = built.weights[name, key]
            else:
                wrong.append(f"{name}.{key}")
        state["components"][name] = weights
    if wrong:
        return state, wrong

    by_tag = built.others | {tag: built.weights[place] for place, tag in built.tags.items()}

    def filled(leaf: object) -> object:
        if not (isinstance(leaf, str) and _is_tag(leaf)):
            return leaf
        if leaf not in by_tag:
            wrong.append("a buffer or tensor outside the state_dict")
            return None
        return by_tag[leaf].to("cpu", copy=True)

    for name in _MAY_HOLD_COPIES:
        state[name] = map_leaves(filled, state[name])
    return state, wrong


def _widen_as_stored(model: Model, state: State) -> None:
    """Cast to float32 the half-precision weights that the saved model held in float32."""
    for name, module in model.modules.items():
        stored = state["components"].get(name, {})
        for key, tensor in module.state_dict(keep_vars=True).items():
            if getattr(tensor, "dtype", None) in HALF and _is_tag(stored.get(key)):
                wide = tensor.detach().float()
                if stored[key] == _tag(wide):
                    tensor.data = wide


def _find_tensors(model: Model) -> _Tensors:
    found = _Tensors({}, {}, {})
    for name, part in model.components.items():
        weights = attributes.state_of(part)
        for leaf in leaves(weights.pop(attributes.ATTRIBUTES)):
            tag = _tag(leaf)
            if tag is not None:
                found.others[tag] = leaf
        for key, weight in weights.items():
            tag = _tag(weight)
            if tag is not None:
                found.tags[name, key] = tag
                found.weights[name, key] = weight
    for tag in found.tags.values():
        found.others.pop(tag, None)
    return found


def _tag(value: object) -> str | None:
    """Return what stands for a dense tensor in a file; `None` for any other value."""
    if type(value) is torch.Tensor and value.layout == torch.strided:
        return _TAG + fingerprint(value)
    return None


def _is_tag(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_TAG)
