"""Checks of what users override: a step that bypasses `optimize`, and methods that no fit calls."""

import difflib
import functools
import inspect
import types
from collections.abc import Iterable

import torch

from netwrap._checks.catalog import refuse
from netwrap._data.batch import Batch
from netwrap._model.means import StepResult
from netwrap._training.callback import Callback, overrides
from netwrap._training.state import FitState, LossFunction
from netwrap._training.weights import WatchedBatch
from netwrap._utils.errors import did_you_mean
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.types import Params

_STEP_HOOKS = ("on_loss_computed", "on_grad_computed", "on_step_end")
_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
_TYPO_SIMILARITY = 0.85  # as difflib measures it
# What the hooks of skorch, Keras, Lightning and transformers are named from.
_HOOK_WORDS = {
    *("fit", "train", "training", "val", "valid", "validation", "eval", "evaluate"),
    *("epoch", "batch", "step", "forward", "backward", "optimizer", "zero", "grad"),
    *("begin", "start", "end", "before", "after", "pre"),
}

# The methods that skorch and Lightning call on a net, and what takes their place.
_FOREIGN_METHODS = {
    "infer": "compute_loss",
    "train_step_single": "compute_loss",
    "training_step": "compute_loss",
    "validation_step": "valid_step",
    "evaluation_step": "the module's forward",
    "run_single_epoch": "train_epoch or valid_epoch",
    "fit_loop": "train_epoch or a Callback",
    "get_train_step_accumulator": "accumulate_batches",
    "get_iterator": "a DataLoader as X, or the parameters loader__*",
    "get_dataset": "a Dataset as X",
    "get_split_datasets": "valid_split, or X_val and y_val",
    "get_default_callbacks": "the parameter `callbacks`",
    "initialize_callbacks": "the parameter `callbacks`",
    "initialize_module": "a function as `module`",
    "initialize_criterion": "a function as `criterion`",
    "initialize_optimizer": "a function as `optimizer`",
    "configure_optimizers": "a function as `optimizer`",
}
# Names that anyone might give a method of their own.
_COMMON_NAMES = ("infer", "get_dataset")


class OwnStepWatch:
    """Watches the first epoch of a fit whose `train_step` or `train_epoch` is overridden."""

    def __init__(self, fit: FitState, callbacks: list[Callback]) -> None:
        self.fit = fit
        self.callbacks = callbacks
        self.steps_before = fit.model.progress.step
        self.size_before = self._size_of_weights()
        self.ignores_weights: bool | None = None  # `None` until a batch has had weights

    def watching(self, train_step: LossFunction) -> LossFunction:
        """Wrap `train_step`, to see whether it reads the first weights that it gets."""

        def watched_step(batch: Batch) -> StepResult:
            if batch.weight is None or self.ignores_weights is not None:
                return train_step(batch)
            watched = WatchedBatch.of(batch)
            output = train_step(watched)
            self.ignores_weights = not watched.weights_read
            return output

        return watched_step

    def check(self) -> None:
        """Refuse the settings that only `optimize` applies, if the epoch has trained without it."""
        model = self.fit.model
        if model.progress.step != self.steps_before or self._size_of_weights() == self.size_before:
            return
        if dropped := self._dropped_settings():
            refuse(
                model.config.params,
                "own_step",
                f"The overridden step calls backward and step itself, so {' and '.join(dropped)} "
                "would have no effect. Let it return self.optimize(loss_fn, batch), where "
                "loss_fn(batch) only computes the loss.",
            )

    def _dropped_settings(self) -> list[str]:
        model = self.fit.model
        config = model.config
        is_set = {
            "clip_grad_norm": config.clip_grad_norm is not None,
            "accumulate_batches": config.accumulate_batches > 1,
            "validate_every_steps": config.validate_every_steps is not None,
            "mixed precision": model.runtime.mixed_dtype is not None,
            "distributed": config.distributed,
            "the rows' weights": bool(self.ignores_weights),
        }
        dropped = [name for name in is_set if is_set[name]]
        for callback in self.callbacks:
            acts_on_steps = any(overrides(callback, hook) for hook in _STEP_HOOKS)
            averages_by_epoch = getattr(callback, "method", None) == "swa"
            only_watches = callback.run_stage in ("measure", "report")
            if acts_on_steps and not (averages_by_epoch or only_watches):
                dropped.append(type(callback).__name__)
        return dropped

    def _size_of_weights(self) -> float:
        modules = self.fit.model.trained_by("optimizer").values()
        weights = [p.detach() for module in modules for p in module.parameters() if p.requires_grad]
        return float(torch.nn.utils.get_total_norm(weights))


def check_methods(params: Params, estimator_type: type, callbacks: Iterable[Callback]) -> None:
    """Refuse a misnamed hook of a callback, and another library's method on the estimator."""
    for kind in (estimator_type, *map(type, callbacks)):
        for finding in _findings(kind):
            refuse(params, "unused_method", finding)


@functools.lru_cache(maxsize=256)  # partial_fit asks at each call
def _findings(kind: type) -> list[str]:
    methods = _users_methods(kind)
    findings = []
    for name, method in methods.items():
        if issubclass(kind, Callback):
            remedy = _remedy_for_callback(name)
        else:
            remedy = _remedy_for_estimator(name, method)
        others = [other for other in methods.values() if other is not method]
        if remedy and not any(_mentions(other.__code__, name) for other in others):
            findings.append(f"No fit calls {kind.__name__}.{name}, so it does nothing. {remedy}")
    return findings


def _remedy_for_callback(name: str) -> str | None:
    if name == "initialize":
        return "Use on_train_begin instead."
    if name in _HOOKS or not _looks_like_a_hook(name):
        return None
    hint = did_you_mean(name.replace("start", "begin"), _HOOKS)
    return f"The hooks are {', '.join(_HOOKS)}.{hint}"


def _remedy_for_estimator(name: str, method: types.FunctionType) -> str | None:
    if _looks_like_a_hook(name) and name.startswith("on_"):
        return "Hooks belong to a netwrap.callbacks.Callback, which goes in `callbacks`."
    if name not in _FOREIGN_METHODS:
        return None
    if name in _COMMON_NAMES:
        takes_fit_params = "fit_params" in method.__code__.co_varnames
        calls_super = _mentions(method.__code__, "super") and _mentions(method.__code__, name)
        if not (takes_fit_params or calls_super):
            return None
    return f"Use {_FOREIGN_METHODS[name]} instead."


def _looks_like_a_hook(name: str) -> bool:
    if name.startswith("_"):
        return False
    first, *words = name.split("_")
    if first == "on" and words and _HOOK_WORDS.issuperset(words):
        return True
    return bool(difflib.get_close_matches(name, _HOOKS, cutoff=_TYPO_SIMILARITY))


def _users_methods(kind: type) -> dict[str, types.FunctionType]:
    """Collect the functions of a class, and of those of its bases that are not netwrap's."""
    methods = {}
    for base in reversed(kind.__mro__):
        if is_from_netwrap(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            if isinstance(member, types.FunctionType):
                member = inspect.unwrap(member)  # a decorator hides the method's own code
            if isinstance(member, types.FunctionType):
                methods[name] = member
    return methods


def _mentions(code: types.CodeType, name: str) -> bool:
    """Tell whether code uses a name. A method that the class itself calls is a helper."""
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return name in code.co_names or any(_mentions(each, name) for each in inner)
