"""Frozen weights are left out of a file, and taken back from the net that loads it."""

import contextlib
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from netwrap._model import attributes
from netwrap._model.half import HALF
from netwrap._model.model import Model
from netwrap._storage import objects
from netwrap._storage.fingerprint import fingerprint
from netwrap._utils.nested import leaves, map_leaves

State = dict[str, Any]

_TAG = "__frozen__"
_HOLDERS = ("attributes", "callbacks", "callback_attributes")  # which may hold copies of weights


def leave_out(model: Model, state: State, held_still: Collection[nn.Parameter]) -> None:
    """Put a digest in place of each frozen tensor that building the model again gives back.

    So a weight that was trained before it was frozen stays, as does a buffer that has moved.
    """
    twin = objects.built_again(model, model.progress.seed)
    weights, others = _digests(twin)
    left_out, state["frozen_bytes"] = set(others), sum(x.nbytes for x in others.values())
    for name, stored in state["components"].items():
        part = model.components[name]
        named = part.named_parameters(remove_duplicate=False) if name in model.modules else ()
        # peft freezes a copy of a new head, which each process draws anew.
        kept = {
            key
            for key, x in named
            if (x.requires_grad and x not in held_still) or ".original_module." in key
        }
        state["components"][name] = stored = dict(stored)  # without the layers' versions
        for key, value in stored.items():
            digest = weights.get((name, key), [None])[0]
            if digest and key not in kept and digest == _digest(value):
                stored[key] = _TAG + digest
                state["frozen_bytes"] += value.nbytes
                left_out.add(digest)

    def shortened(leaf: Any) -> Any:
        digest = _digest(leaf)
        return f"{_TAG}{digest}" if digest in left_out else leaf

    state.update({name: map_leaves(shortened, state[name]) for name in _HOLDERS})


def take_back(model: Model, state: State) -> tuple[State, list[str]]:
    """Fill in what was left out from `model`. Also name the tensors that it has otherwise."""
    _widen_as_stored(model, state)
    (weights, found), wrong = _digests(model), []
    found |= dict(weights.values())
    components = {}
    for name, stored in state["components"].items():
        components[name] = own = model.components[name].state_dict()  # has the layers' versions
        own.clear()
        for key, value in stored.items():
            digest, tensor = weights.get((name, key), ("", None))
            own[key] = tensor if _is_digest(value) else value
            wrong += [f"{name}.{key}"] * (_is_digest(value) and value != _TAG + digest)

    def filled(leaf: Any) -> Any:
        if not _is_digest(leaf):
            return leaf
        with contextlib.suppress(KeyError):
            return found[leaf.removeprefix(_TAG)].to("cpu", copy=True)
        wrong.append("a buffer or tensor outside the state_dict")

    holders = {} if wrong else {name: map_leaves(filled, state[name]) for name in _HOLDERS}
    return {**state, **holders, "components": components}, wrong


def _widen_as_stored(model: Model, state: State) -> None:
    """Cast the half-precision weights that were left out in float32, as up to format 2 all were."""
    for name, module in model.modules.items():
        stored = state["components"].get(name, {})
        for key, tensor in module.state_dict(keep_vars=True).items():
            if getattr(tensor, "dtype", None) in HALF and _is_digest(stored.get(key)):
                wide = tensor.detach().float()
                if stored[key] == f"{_TAG}{_digest(wide)}":
                    tensor.data = wide


def _digests(model: Model) -> tuple[dict[tuple[str, str], tuple[str, Any]], dict[str, Any]]:
    """Return the digest and the value of each weight, and the other tensors by their digests."""
    weights: dict[tuple[str, str], tuple[str, Any]] = {}
    others: dict[str, Any] = {}
    for name, part in model.components.items():
        own = attributes.state_of(part)
        tree = own.pop(attributes.ATTRIBUTES)
        others |= {digest: x for x in leaves(tree) if (digest := _digest(x))}
        weights |= {(name, key): (digest, x) for key, x in own.items() if (digest := _digest(x))}
    listed = dict(weights.values())
    return weights, {k: x for k, x in others.items() if k not in listed}


def _digest(value: Any) -> str | None:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return fingerprint(value) if is_dense else None


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_TAG)
