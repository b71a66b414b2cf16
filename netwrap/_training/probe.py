"""What a model computes on a few fixed rows, by which a stored fit is told from an edited one."""

import contextlib
import copy
import dataclasses

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset
from torch.utils.hooks import RemovableHandle

from netwrap._data.batch import Batch
from netwrap._data.inputs import Stream
from netwrap._history.history import History
from netwrap._model import seeds
from netwrap._model.copying import copy_callback, copy_instance
from netwrap._model.inference import call, first_batch
from netwrap._model.model import Model
from netwrap._model.snapshot import preserved_attributes
from netwrap._storage import form, legacy
from netwrap._storage.file import PathLike
from netwrap._training.state import FitState
from netwrap._utils.nested import leaves, map_tensors
from netwrap._utils.types import Nested, State

_KEPT = 256  # numbers of each result


class Probe:
    """Runs copies of a fit's components, so that nothing of the fit changes."""

    def __init__(self, fit: FitState) -> None:
        self.fit = fit
        self.batch = _fixed_rows(fit)
        self.rows = legacy.fingerprint_of_rows(self.batch)

    def run(self, path: PathLike | None, seed: int) -> State:
        """Return the results of the model, or of the one stored at `path`."""
        results: dict[str, list[float]] = {}
        device = self.fit.model.runtime.device
        with seeds.preserved_generators(device), torch.enable_grad():
            model = _copy(self.fit.model, path)
            if model is not None and self.batch is not None:
                for mode in ("eval", "train"):
                    seeds.seed_globals(seed, device)
                    # The user's own train_step may be all that knows how to call the module.
                    with contextlib.suppress(Exception), _out_of_reach(self.fit.model):
                        self._record(model, mode, results)
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
        return {"rows": self.rows, "device": device.type, "gpu": gpu, "results": results}

    def _record(self, model: Model, mode: str, results: dict[str, list[float]]) -> None:
        def fresh_rows() -> Batch:
            return map_tensors(torch.clone, self.batch)

        model.eval()
        if mode == "train":
            model.train({})
        with contextlib.suppress(Exception):
            X = model.task.module_input(model.runtime.place(fresh_rows()))
            results[f"{mode} output"] = _numbers(call(model.components["module"], X))
        if mode == "train":
            # A callback may have frozen some at the time of saving.
            every = (p for part in model.modules.values() for p in part.parameters())
            parameters = [p.requires_grad_() for p in every if p.is_floating_point()]
            steps = self.fit.host.predictor(model)
            with preserved_attributes(steps):  # it shares the estimator's lists
                output = steps.compute_loss(model.runtime.place(fresh_rows()))
            loss = output["loss"] if isinstance(output, dict) else output
            results["loss"] = _numbers(loss)
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            results["gradients"] = _numbers(torch.stack([each.norm() for each in gradients]))


def _fixed_rows(fit: FitState) -> Batch | None:
    source = fit.whole
    size = fit.model.config.batch_size
    first = None
    with seeds.preserved_generators(fit.model.runtime.device):
        seeds.seed_globals(0, fit.model.runtime.device)
        if isinstance(source.inputs, Stream):
            data = source.inputs.original
            if isinstance(getattr(data, "dataset", data), IterableDataset):
                first = fit.first  # reading it again might take rows from the fit
            else:
                first = next(iter(source.inputs.in_order(size, any_order=True)), None)
            if first is None:
                return None
        batch: Batch = map_tensors(torch.clone, first_batch(source, size, first))
        return batch


def _copy(model: Model, path: PathLike | None) -> Model | None:
    try:
        parts = {name: copy_instance(part) for name, part in model.components.items()}
        callbacks = copy_callback(model.callbacks) if path else model.callbacks
    except Exception:  # each library refuses with an error of its own choice
        return None
    twin = dataclasses.replace(model, components=parts, callbacks=callbacks)
    if path:
        twin.task = copy.copy(model.task)
        twin.optimizers = {}
        twin.history = History()
        form.restore(twin, form.read(path), path, compares=False)
    return twin


def _out_of_reach(model: Model) -> RemovableHandle:
    """Keep the model's layers from running, as a closure in its copy may still lead to them."""
    layers = {id(layer) for part in model.modules.values() for layer in part.modules()}

    def refuse(layer: nn.Module, inputs: object) -> None:
        if id(layer) in layers:
            raise RuntimeError("The copy calls the original.")

    return nn.modules.module.register_module_forward_pre_hook(refuse)


def _numbers(result: Nested) -> list[float]:
    """Pick evenly spaced values from each tensor."""
    numbers = []
    for tensor in leaves(result):
        if not isinstance(tensor, torch.Tensor):
            continue
        flat = tensor.detach().flatten()
        positions = np.linspace(0, len(flat) - 1, min(len(flat), _KEPT), dtype=int)
        for number in flat[positions].tolist():
            numbers.append(float(abs(number) if isinstance(number, complex) else number))
    return numbers
