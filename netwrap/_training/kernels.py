"""Which kernels the training steps of a fit use. It never depends on how they are captured."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from netwrap._data.inputs import Stream
from netwrap._kernels.channels_last import ChannelsLast
from netwrap._kernels.mode import FOR_COMPILER, FOR_KERNELS, CheaperKernels
from netwrap._model.inference import call, first_batch
from netwrap._model.means import as_output
from netwrap._model.model import Model, Progress
from netwrap._model.modes import layers_of
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._training.state import FitState
from netwrap._utils.nested import leaves


class Kernels:
    """The modes around a training loss. By default there are none."""

    def __init__(
        self,
        *,
        cheaper: bool = False,
        layout: ChannelsLast | None = None,
        encoders: Sequence[nn.TransformerEncoder] = (),
    ) -> None:
        self._cheaper = cheaper
        self._layout = layout
        self._encoders = encoders
        self._is_used = False

    def allows_modes(self) -> bool:
        """Tell whether a `TorchFunctionMode` leaves the step's result as it is.

        Any mode turns off the fast path that torch's encoder takes in eval mode. Only that path
        gives zeros for padding, so a frozen encoder would give other features than in `predict`.
        """
        return not self._encoders or all(map(_is_being_trained, self._encoders))

    @contextlib.contextmanager
    def active(self, *, for_compiler: bool = False) -> Iterator[None]:
        """Enclose the forward pass and the loss."""
        if not self.allows_modes():
            yield
            return
        cheaper = None
        if self._cheaper:
            cheaper = CheaperKernels(FOR_COMPILER if for_compiler else FOR_KERNELS)
        # The inner mode sees a call first.
        with cheaper or contextlib.nullcontext(), self._layout or contextlib.nullcontext():
            yield
        self._is_used = self._is_used or bool(cheaper and cheaper.is_used)

    def follow(self, progress: Progress) -> None:
        """Drop a mode for which the model's first step had no use: it slows every call of torch.

        Call this after each step. The progress keeps the finding, so a resumed fit does the same.
        """
        if self._cheaper and progress.uses_kernels is None and self.allows_modes():
            progress.uses_kernels = self._is_used
            self._cheaper = self._is_used

    def finish_step(self) -> None:
        """Run after the backward pass."""
        if self._layout is not None:
            self._layout.restore()


def uses_cheaper_kernels(model: Model) -> bool:
    """Tell whether the model's training steps may replace torch's kernels."""
    return bool(model.config.compile) and _is_on_plain_cpu(model)


def kernels_for(fit: FitState) -> Kernels:
    """Choose the kernels of a fit, by facts that a resumed or continued fit shares."""
    cheaper = uses_cheaper_kernels(fit.model)
    has_mode = cheaper and fit.model.progress.uses_kernels is not False
    encoders = encoders_with_fast_path(fit.model)
    if _may_convolve(fit.model, cheaper):
        layout = ChannelsLast(cheaper_kernels=cheaper)
        if _trains_with(Kernels(cheaper=has_mode, layout=layout), fit) and layout.is_used:
            return Kernels(cheaper=has_mode, layout=layout, encoders=encoders)
    return Kernels(cheaper=has_mode, encoders=encoders)


def encoders_with_fast_path(model: Model) -> list[nn.TransformerEncoder]:
    """List the encoders for which `Kernels.allows_modes` matters."""
    layers = layers_of(model.modules.values())
    encoders = [layer for layer in layers if isinstance(layer, nn.TransformerEncoder)]
    return [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]


def _is_being_trained(encoder: nn.Module) -> bool:
    """A frozen one may still be in training mode, until the module's `forward` calls its `eval`."""
    return encoder.training and any(weight.requires_grad for weight in encoder.parameters())


def _is_on_plain_cpu(model: Model) -> bool:
    return model.runtime.device.type == "cpu" and not model.runtime.mixed_dtype


def _may_convolve(model: Model, cheaper: bool) -> bool:
    if not _is_on_plain_cpu(model) or len(model.optimizers) != 1:
        return False
    if cheaper:
        if model.config.overrides("train_step", "train_epoch", "optimize"):
            return False  # such a step cannot be tried beforehand
        return any(weight.ndim in (3, 4) for weight in model.components["module"].parameters())
    return len(model.schema.row_shape or ()) >= 2


def _trains_with(kernels: Kernels, fit: FitState) -> bool:
    """Try a forward and backward pass on a few rows. Nothing is timed, so seeded fits repeat."""
    if isinstance(fit.whole.inputs, Stream) and fit.first is None:
        return False  # a look at its rows would take them from the fit
    model = fit.model
    runtime = model.runtime
    module = model.components["module"]
    restoring = preserved_state(model.modules.values(), runtime.device, fit.host.steps)
    with ignoring_errors(), restoring, model.evaluating():
        batch = runtime.place(first_batch(fit.whole, 2, fit.first))
        with model.as_in_a_step(), torch.enable_grad():
            with kernels.active():
                if _has_users_loss(model):
                    outputs = [as_output(fit.host.steps.compute_loss(batch))["loss"]]
                else:
                    outputs = leaves(call(module, batch.X))
            sums = [x.sum() for x in outputs if getattr(x, "requires_grad", False)]
            # A backward pass of the user's own may not take the layout.
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            torch.autograd.grad(sums, trained, allow_unused=True)
        return True
    return False


def _has_users_loss(model: Model) -> bool:
    """Tell whether `compute_loss` runs the user's code beyond the module, and the step calls it."""
    if model.config.overrides("train_step"):
        return False
    criterion = model.components.get("criterion")
    is_torchs = criterion is None or type(criterion).__module__.startswith("torch.")
    return not (is_torchs and model.config.has_stock_loss)
