"""Callbacks that freeze or average the weights, and how to notice that a user edits them."""

import zlib
from collections.abc import Collection, Sequence

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from netwrap._data.batch import Batch
from netwrap._model.optimizers import match_parameters
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.types import State
from netwrap.callbacks._rules import check_choice, check_count, check_non_negative, check_only_one

_Tensors = dict[str, torch.Tensor]


class Freeze(Callback):
    """Keep parameters as they are, for the whole fit or for its first epochs.

    A pattern whose parameters all came frozen thaws them after ``until_epoch``; among others that
    train, frozen ones stay frozen. When the fit ends, each has the ``requires_grad`` it began with.

    Parameters
    ----------
    patterns : str or list of str
        Shell-style patterns of parameter names, such as ``"encoder.*"``. Another component's
        names begin with its own, as in ``"critic.*"``. A pattern that matches nothing is an error.
    until_epoch : int, optional
        The last frozen epoch, counted from 1 across continued fits. By default all are.
    freeze_statistics : bool, default=True
        Run a normalization layer whose parameters are all frozen in eval mode, so that its
        running statistics stay too.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from netwrap import NeuralNetClassifier
    >>> module = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    >>> net = NeuralNetClassifier(module, callbacks=[Freeze("0.*")], lr=0.05)
    >>> net.fit(*load_iris(return_X_y=True)).module_[0].weight.cpu().equal(module[0].weight)
    True
    """

    _matched: dict[nn.Parameter, bool]  # each with the `requires_grad` that it began with
    _thawing: list[nn.Parameter]  # those that train after `until_epoch`
    _in_eval_mode: list[nn.Module]  # the normalization layers that this callback has switched

    def __init__(
        self,
        patterns: str | Sequence[str],
        until_epoch: int | None = None,
        *,
        freeze_statistics: bool = True,
    ) -> None:
        self.patterns = patterns
        self.until_epoch = until_epoch
        self.freeze_statistics = freeze_statistics

    def on_fit_setup(self, ctx: Context) -> None:
        check_count("Freeze", "until_epoch", self.until_epoch, none_ok=True)
        groups = [match_parameters(ctx.modules, pattern) for pattern in self._pattern_list()]
        self._matched = {}
        self._thawing = []
        self._in_eval_mode = []
        for group in groups:
            for parameter in group:
                self._matched[parameter] = parameter.requires_grad
            trainable = [parameter for parameter in group if parameter.requires_grad]
            # To name only frozen parameters makes sense only as a request to thaw them.
            self._thawing += trainable if trainable else group

    def on_train_begin(self, ctx: Context) -> None:
        if self.until_epoch is not None and ctx.epoch >= self.until_epoch:
            self._thaw()

    def on_epoch_begin(self, ctx: Context) -> None:
        if self.until_epoch is not None and ctx.epoch > self.until_epoch:
            return
        # Done each epoch, since another Freeze may have thawed the same parameters.
        for parameter in self._matched:
            parameter.requires_grad = False
            parameter.grad = None
        if self.freeze_statistics:
            for module in ctx.modules.values():
                self._freeze_running_statistics(module)

    def on_epoch_end(self, ctx: Context) -> None:
        if ctx.epoch == self.until_epoch:
            self._thaw()

    def on_train_end(self, ctx: Context) -> None:
        for parameter, requires_grad in self._matched.items():
            parameter.requires_grad = requires_grad
        self._matched = {}
        self._thawing = []
        self._in_eval_mode = []

    def _pattern_list(self) -> list[str]:
        patterns = self.patterns
        if isinstance(patterns, str):
            return [patterns]
        is_list = isinstance(patterns, list | tuple)
        if not is_list or not patterns or not all(isinstance(each, str) for each in patterns):
            raise ValueError(f"Freeze's patterns must be one or more str, got {patterns!r}.")
        return list(patterns)

    def _freeze_running_statistics(self, module: nn.Module) -> None:
        """Put the normalization layers whose parameters are all frozen in eval mode."""
        for layer in module.modules():
            if not layer.training or not getattr(layer, "track_running_stats", False):
                continue
            parameters = list(layer.parameters())
            is_matched = any(parameter in self._matched for parameter in parameters)
            is_trainable = any(parameter.requires_grad for parameter in parameters)
            if is_matched and not is_trainable:
                self._in_eval_mode.append(layer.eval())

    def _thaw(self) -> None:
        for parameter in self._thawing:
            # Integer parameters, such as quantized ones, cannot have a gradient.
            parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()
        while self._in_eval_mode:
            self._in_eval_mode.pop().train()


class WeightAveraging(Callback):
    """Average the weights over training, as an exponential (EMA) or an equal (SWA) mean.

    The module holds the average whenever no step is running. So validation, early stopping,
    checkpoints and the fitted net all have it, while training goes on from the raw weights.
    It covers what the main optimizer trains (a GAN's generator, not its critic), with float
    buffers such as BatchNorm's statistics. Weights that you edit, prune or replace stay so.

    Parameters
    ----------
    method : {"ema", "swa"}, default="ema"
        ``"ema"`` takes in the weights after each step. ``"swa"`` does so after each epoch, and
        before each validation inside one.
    decay : float, default=0.999
        The share of the old average in each update of ``"ema"``.
    warmup : bool, default=True
        Cap the decay of update ``n`` at ``(n + 1) / (n + 10)``, so that a short fit does not
        return mostly its first weights. ``False`` gives torch's ``AveragedModel``.
    start_epoch : int, default=1
        The first epoch that is averaged. SWA is usually started late in training.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> averaging = WeightAveraging("swa", start_epoch=40)
    >>> net = NeuralNetClassifier(callbacks=[averaging], lr=0.01, max_epochs=50, random_state=0)
    >>> net.fit(X, y).score(X, y) > 0.9
    True
    """

    run_stage = "prepare"  # the other callbacks find the weights already swapped

    # There are two sets of weights: the raw ones, which the optimizer trains, and their average.
    # The module holds one set, and `_spare` the other.
    _count = 0  # of the sets of raw weights in the average
    _showing = False  # whether the module holds the average
    _spare: _Tensors = {}
    _left: frozenset[tuple[str, int]] = frozenset()  # checksums of the module after the last fit
    # Only while a fit runs:
    _live: _Tensors = {}  # the module's tensors, as last seen
    _shown: _Tensors = {}  # a copy of the average in the module, to notice a user's edits by

    def __init__(
        self,
        method: str = "ema",
        *,
        decay: float = 0.999,
        warmup: bool = True,
        start_epoch: int = 1,
    ) -> None:
        self.method = method
        self.decay = decay
        self.warmup = warmup
        self.start_epoch = start_epoch

    def on_train_begin(self, ctx: Context) -> None:
        check_choice("WeightAveraging", "method", self.method, ("ema", "swa"))
        check_non_negative("WeightAveraging", "decay", self.decay, below=1)
        check_count("WeightAveraging", "start_epoch", self.start_epoch)
        check_only_one(
            ctx, WeightAveraging, "A fit returns one model, so it takes only one WeightAveraging."
        )
        if self._count:
            self._continue_earlier_fit(ctx)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._swap_in(ctx, average=False)

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        self._swap_in(ctx, average=False)  # a validation within the epoch has had the average

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        if self.method == "ema" and optimizer_name == "optimizer":
            self._update_average(ctx)

    def on_steps_pause(self, ctx: Context) -> None:
        if self._showing:
            return
        if self.method == "swa":
            self._update_average(ctx)
        self._swap_in(ctx, average=True)

    def on_train_end(self, ctx: Context) -> None:
        self._swap_in(ctx, average=True)
        if self._count:
            self._track_tensors(ctx)
        self._spare = self._stored_weights()
        self._left = self._checksums()
        self._live = {}
        self._shown = {}

    def state_dict(self) -> State:
        return {
            "count": self._count,
            "holds": "raw" if self._showing else "average",
            "weights": self._stored_weights(),
            "checksums": dict(sorted(self._checksums())),
        }

    def load_state_dict(self, state: State) -> None:
        self._count = state["count"]
        self._showing = state["holds"] == "raw"
        self._spare = {name: tensor.clone() for name, tensor in state["weights"].items()}
        self._left = frozenset(state.get("checksums", {}).items())

    def _continue_earlier_fit(self, ctx: Context) -> None:
        """Move the spares to the device. A tensor that was edited between fits starts afresh."""
        self._track_tensors(ctx)
        for name, live in self._live.items():
            if self._left and (name, _checksum(live)) not in self._left:
                self._spare[name] = live.detach().clone()
            self._spare[name] = self._spare[name].to(live)
        if self._showing and runs_users_code(ctx):
            self._shown = {name: live.detach().clone() for name, live in self._live.items()}

    def _update_average(self, ctx: Context) -> None:
        if ctx.epoch < self.start_epoch:
            return
        self._track_tensors(ctx)  # the first time, this starts the average as a copy
        n = self._count
        if n:
            if self.method == "swa":
                update = get_swa_multi_avg_fn()
            elif self.warmup:
                update = get_ema_multi_avg_fn(min(self.decay, (n + 1) / (n + 10)))
            else:
                update = get_ema_multi_avg_fn(self.decay)
            update(list(self._spare.values()), list(self._live.values()), n)
        self._count += 1

    def _swap_in(self, ctx: Context, *, average: bool) -> None:
        """Give the module the average or the raw weights, and keep the other set as the spare."""
        if self._showing == average or not self._count:
            return
        self._track_tensors(ctx)
        incoming = {name: self._spare_with_edits(name) for name in self._live}
        self._shown = incoming if average and runs_users_code(ctx) else {}
        with torch.no_grad():
            for name, live in self._live.items():
                self._spare[name] = live.clone()
                live.copy_(incoming[name])
        self._showing = average

    def _track_tensors(self, ctx: Context) -> None:
        """Keep a spare for each tensor that the modules have, and for no other.

        A parameter keeps its spare when it is renamed, as by pruning. A new one starts afresh.
        """
        live = _tensors_to_average(ctx)
        same_dtypes = all(
            tensor.dtype == self._spare.get(name, tensor).dtype for name, tensor in live.items()
        )
        if same_dtypes and _names_and_ids(live) == _names_and_ids(self._live):
            return
        old_names = {id(tensor): name for name, tensor in self._live.items()}
        spare = {}
        shown = {}
        for name, tensor in live.items():
            # A buffer goes by its name, since a module may replace it as it runs.
            old_name: str | None = name
            if self._live and isinstance(tensor, nn.Parameter):
                old_name = old_names.get(id(tensor))
            if old_name in self._spare and self._spare[old_name].shape == tensor.shape:
                spare[name] = self._spare[old_name].to(tensor.dtype)  # thawing may widen it
                if old_name in self._shown:
                    shown[name] = self._shown[old_name]
            else:
                spare[name] = tensor.detach().clone()
        self._live = live
        self._spare = spare
        self._shown = shown

    def _spare_with_edits(self, name: str) -> torch.Tensor:
        """Return a spare, with the values that the user's code has changed in the average."""
        if name not in self._shown:
            return self._spare[name]
        live = self._live[name].detach()
        is_unchanged = live == self._shown[name]
        return torch.where(is_unchanged, self._spare[name], live)

    def _stored_weights(self) -> _Tensors:
        return {name: self._spare_with_edits(name).cpu() for name in self._spare}

    def _checksums(self) -> frozenset[tuple[str, int]]:
        """Describe the modules' weights, so that a continued fit can tell which were edited."""
        if not self._live:
            return self._left
        return frozenset((name, _checksum(tensor)) for name, tensor in self._live.items())


def _tensors_to_average(ctx: Context) -> _Tensors:
    by_id: dict[int, tuple[str, torch.Tensor]] = {}  # so that tied weights count once
    for component, module in ctx.trained_by("optimizer").items():
        state = module.state_dict(prefix=f"{component}.", keep_vars=True)
        for name, tensor in state.items():
            if not torch.is_tensor(tensor) or _is_pruning_mask(name, state):
                continue
            if tensor.is_floating_point() or tensor.is_complex():
                by_id.setdefault(id(tensor), (name, tensor))
    return dict(by_id.values())


def _names_and_ids(tensors: _Tensors) -> list[tuple[str, int]]:
    return [(name, id(tensor)) for name, tensor in tensors.items()]


def _checksum(tensor: torch.Tensor) -> int:
    as_bytes = tensor.detach().contiguous().flatten().view(torch.uint8)  # NumPy lacks bfloat16
    return zlib.crc32(as_bytes.numpy(force=True).data)


# Noticing that the user's code changes a module during a fit, as pruning does


def runs_users_code(ctx: Context) -> bool:
    """Tell whether a callback or subclass of the user's could change the modules between steps."""
    classes = [ctx.estimator_type, *map(type, ctx.callbacks.values())]
    return not all(map(is_from_netwrap, classes))


def module_structure(ctx: Context) -> dict[str, list[int]]:
    """Describe the modules by each parameter's shape, and by how much each pruning mask keeps."""
    structure: dict[str, list[int]] = {}
    for component, module in ctx.modules.items():
        for name, parameter in module.named_parameters(component):
            structure[name] = list(parameter.shape)
        for name, buffer in module.named_buffers(component):
            if _is_pruning_mask(name, structure):
                structure[name] = [int(buffer.count_nonzero())]
    return structure


def _is_pruning_mask(name: str, names: Collection[str]) -> bool:
    """Recognize a mask of `torch.nn.utils.prune`, which turns `w` into `w_orig` and `w_mask`."""
    return name.endswith("_mask") and name.removesuffix("_mask") + "_orig" in names
