"""`LayerStats`: what happens in each layer while a net trains."""

import contextlib
import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from netwrap._data.batch import Batch
from netwrap._model.parameters import COUNT
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra
from netwrap._utils.nested import leaves
from netwrap._utils.types import Nested, State

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Record = dict[str, Any]

# The entries of a record, each with the title and the scale of its plot.
_MEASURES = {
    "activation_mean": ("mean of the output", "linear"),
    "activation_std": ("spread of the output", "log"),
    "dead_share": ("share of dead units", "linear"),
    "grad_norm": ("norm of the gradient", "log"),
    "update_ratio": ("update over weights", "log"),
}
_OF_CHANNELS = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.InstanceNorm1d, nn.GroupNorm)
_AUTO_SAMPLES = 50  # in a fit, for every="auto"
_AUTO_EVERY = 100  # in a fit of unknown length
_MOST_IN_LEGEND = 24  # layers


class LayerStats(Callback):
    """Records each layer's activations, gradients and updates, to show why a net does not learn.

    At a sampled step, the batch runs through the module once more. The fit's result stays the same.

    Parameters
    ----------
    every : int or "auto", default="auto"
        The steps between two samples, of which the first is step 1. ``"auto"`` gives about 50.

    Attributes
    ----------
    records_ : list of dict
        One for each sampled ``step``, and each ``layer`` that has weights or no sublayers.

        - ``activation_mean``, ``activation_std``: of its output.
        - ``dead_share``: the share of its units, or channels, whose output is the same for the
          whole batch, as that of a dead ReLU or a saturated tanh is. Of a layer with weights, the
          share whose weights get no gradient, which also shows the ReLU that is a function call.
        - ``grad_norm``: of its weights, before clipping.
        - ``update_ratio``: the norm of the step over that of the weights; 0.001 is typical.

        What a layer does not have is NaN.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(callbacks=[LayerStats()]).fit(*load_iris(return_X_y=True))
    >>> [record["layer"] for record in net.callbacks_["LayerStats"].records_[:3]]
    ['0', '1', '2']
    """

    run_stage = "measure"

    def __init__(self, every: int | str = "auto") -> None:
        self.every = every

    def on_train_begin(self, ctx: Context) -> None:
        COUNT.or_one_of("auto").check("LayerStats' every", self.every)
        self.records_: list[Record] = getattr(self, "records_", [])
        self._open: dict[str, Record] = {}  # of the step that is being sampled
        self._before: dict[str, list[Tensor]] = {}
        if self.every != "auto":
            self._every = int(self.every)
        elif ctx.steps_per_epoch is None:
            self._every = _AUTO_EVERY
        else:
            self._every = math.ceil(ctx.last_epoch * ctx.steps_per_epoch / _AUTO_SAMPLES)

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        if ctx.step % self._every or self._open:
            return
        layers = _layers(ctx)
        blank = {"step": ctx.step + 1, **dict.fromkeys(_MEASURES, math.nan)}
        self._open = {name: {"layer": name, **blank} for name in layers}
        weighted: list[nn.Module] = []  # the layers with weights, as they run
        with contextlib.ExitStack() as hooks:
            for name, layer in layers.items():
                if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                    hook = functools.partial(_measure_output, self._open[name], weighted)
                    hooks.enter_context(layer.register_forward_hook(hook))
            ctx.rehearse(batch)

    def on_grad_computed(self, ctx: Context, optimizer_name: str) -> None:
        if not self._open:
            return
        for name, layer in _layers(ctx, optimizer_name).items():
            weights = [x for x in layer.parameters(recurse=False) if x.requires_grad]
            if not weights or name in self._before:  # an optimizer may take several passes
                continue
            grads = [x.grad.to_dense() for x in weights if x.grad is not None]
            self._open[name]["grad_norm"] = _norm(grads)
            if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and grads:
                has_gradient = grads[0].reshape(len(grads[0]), -1).any(1)
                self._open[name]["dead_share"] = 1 - has_gradient.float().mean().item()
            self._before[name] = [weight.detach().clone() for weight in weights]

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        if not self._open or ctx.accumulating:
            return
        layers = _layers(ctx)
        for name, before in self._before.items():
            weights = [x for x in layers[name].parameters(recurse=False) if x.requires_grad]
            change = _norm([now - then for now, then in zip(weights, before, strict=True)])
            self._open[name]["update_ratio"] = change / (_norm(before) or math.nan)
        self.records_ += self._open.values()
        self._open = {}
        self._before = {}

    def state_dict(self) -> State:
        return {"records": getattr(self, "records_", [])}

    def load_state_dict(self, state: State) -> None:
        self.records_ = list(state["records"])

    def plot(self) -> "Figure":
        """Draw each measure against the step, with a line for each layer. Needs the ``plot`` extra.

        Returns
        -------
        matplotlib.figure.Figure
            The colours run from the first layer, in dark blue, to the last.
        """
        if not getattr(self, "records_", None):
            raise ValueError("There are no records. Plot the fit's copy: net.callbacks_[name].")
        pyplot = import_extra("matplotlib.pyplot", "plot")
        by_layer: dict[str, list[Record]] = {}
        for record in self.records_:
            by_layer.setdefault(record["layer"], []).append(record)
        colors = pyplot.get_cmap("turbo")(np.linspace(0.05, 0.95, len(by_layer)))

        figure, axes = pyplot.subplots(2, 3, figsize=(11, 5.5), layout="constrained")
        *panels, legend = axes.flat
        for ax, (measure, (title, scale)) in zip(panels, _MEASURES.items(), strict=True):
            for (layer, records), color in zip(by_layer.items(), colors, strict=True):
                steps, values = np.transpose([(x["step"], x[measure]) for x in records])
                label = layer.replace("$", r"\$")  # matplotlib would start a formula there
                ax.plot(steps, values, color=color, label=label, marker="." * (len(steps) == 1))
            has_positive = any(record[measure] > 0 for record in self.records_)
            ax.set(title=title, xlabel="step", yscale=scale if has_positive else "linear")
        panels[2].set_ylim(-0.02, 1.02)
        lines = panels[0].get_lines()
        lines = lines[:: math.ceil(len(lines) / _MOST_IN_LEGEND)]
        labels = [line.get_label() for line in lines]
        legend.legend(lines, labels, loc="center", ncols=1 + (len(lines) > 12), title="layer")
        legend.set_axis_off()
        pyplot.close(figure)  # or a notebook would show it twice
        return figure


def _layers(ctx: Context, optimizer_name: str | None = None) -> dict[str, nn.Module]:
    """Name the layers as `param_groups` does."""
    layers = {}
    for optimizer in [optimizer_name] if optimizer_name else ctx.optimizers:
        for component, module in ctx.trained_by(optimizer).items():
            prefix = "" if component == "module" else component
            for name, layer in module.named_modules(prefix=prefix):
                is_leaf = not list(layer.children())
                if _has_weights(layer) or (is_leaf and component != "criterion"):
                    layers[name or component] = layer
    return layers


def _has_weights(layer: nn.Module) -> bool:
    return bool(list(layer.parameters(recurse=False)))


def _measure_output(
    record: Record, weighted: list[nn.Module], layer: nn.Module, inputs: Nested, output: Nested
) -> None:
    if _has_weights(layer):
        weighted.append(layer)
    values = getattr(next(iter(leaves(output)), None), "data", None)  # also of a packed sequence
    if not isinstance(values, Tensor) or not values.is_floating_point() or values.is_nested:
        return
    if not math.isnan(record["activation_mean"]):  # of a layer that runs twice, the first call
        return
    values = values.to_dense().float()
    record["activation_mean"] = values.mean().item()
    record["activation_std"] = values.std(correction=0).item()
    if values.ndim > 1 and len(values) > 1:
        # Images have their channels first, and so have sequences after a convolution.
        has_channels = values.ndim > 3 or any(isinstance(x, _OF_CHANNELS) for x in weighted[-1:])
        units = values.movedim(1 if has_channels else -1, 0).flatten(1)
        record["dead_share"] = (units.amin(1) == units.amax(1)).float().mean().item()


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(x.detach()).item() for x in tensors))
