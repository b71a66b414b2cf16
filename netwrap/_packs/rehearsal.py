"""Trying a copy of a module under `vmap`, so that a refusal leaves the members fit to train."""

import torch

from netwrap._capture.observer import is_library
from netwrap._model.copying import copy_instance
from netwrap._model.modes import layers_of
from netwrap._model.seeds import preserved_generators
from netwrap._packs.changes import ModuleSnapshot
from netwrap._packs.fits import Unpackable
from netwrap._packs.forward import batched_forward
from netwrap._packs.member import Member
from netwrap._utils.nested import map_tensors


def rehearse(member: Member) -> None:
    """Raise what the forward pass of a pack of such members would, if it has the user's code."""
    model, fit = member.model, member.trainer.fit
    layers = layers_of([member.module])
    if all(is_library(type(layer).__module__) for layer in layers):
        return
    module = copy_instance(member.module)
    frozen = model.frozen_modes()
    for layer, twin in zip(layers, layers_of([module]), strict=True):
        twin.training = frozen.get(layer, True)  # the user's `train` may count its calls
    named = (*module.named_parameters(), *module.named_buffers())
    tensors = {name: tensor.detach()[None] for name, tensor in named}
    batch = model.runtime.place(fit.source.take(fit.source.rows()[: fit.batching.size]))
    X = map_tensors(lambda x: x[None], batch.X)
    before = ModuleSnapshot(module)
    device = model.runtime.device
    with preserved_generators(device):
        batched_forward(module, tensors, X, [torch.Generator(device)], lambda make: make(), None)
    if before.has_changed():
        raise Unpackable("the module changes its attributes while it runs")
