"""An estimator's parameters, read once."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from netwrap._model.components import Recipe
from netwrap._utils.params import LATER, with_prefix


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that the engine knows of an estimator. The fields from `lr` on are its parameters."""

    estimator_type: type
    params: Mapping[str, Any]  # all of them, the prefixed ones too
    recipes: Mapping[str, Recipe]  # by component
    overridden: frozenset[str] = frozenset()  # the steps that user code replaces
    fixed: tuple[str, ...] = ()  # further parameters that a continued fit cannot change
    requires_y: bool = False
    min_steps: int = 200  # for max_epochs="auto"
    train_entries: tuple[str, ...] = ("loss",)  # of the stock training step
    valid_entries: tuple[str, ...] = ("loss",)
    later: Mapping[str, Any] = dataclasses.field(default_factory=LATER.copy)  # netwrap's own
    # The user's callback objects by name, each with its parameters as the fit's copy got them.
    given_callbacks: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    lr: float | None
    param_groups: Sequence[tuple[str, Mapping[str, Any]]] | None
    max_epochs: int | str
    batch_size: int | None
    shuffle: bool
    predict_batch_size: int | str | None
    max_batches_per_epoch: int | None
    valid_split: Any
    validate_every_steps: int | None
    scoring: Any
    accumulate_batches: int
    clip_grad_norm: float | None
    device: str | torch.device
    precision: str
    input_dtype: str
    allow_nan: bool
    compile: bool
    distributed: bool
    random_state: int | np.random.RandomState | None
    class_weight: Mapping[Any, float] | str | None = None

    @classmethod
    def of(cls, params: Mapping[str, Any], **traits: Any) -> Self:
        """Read `params`; `traits` are the fields that describe the kind of estimator."""
        if missing := [name for name in _PARAMETERS[:-1] if name not in params]:
            raise TypeError(
                f"{traits['estimator_type'].__name__}.__init__ must take **kwargs and pass them to "
                f"super().__init__, or else it hides parameters such as {missing[0]}."
            )
        return cls(params=params, **{k: params[k] for k in _PARAMETERS if k in params}, **traits)

    def overrides(self, *steps: str) -> bool:
        """Tell whether user code replaces any of `steps`."""
        return not self.overridden.isdisjoint(steps)

    def optimizer_settings(self, name: str) -> dict[str, Any]:
        """Return an optimizer's arguments; `lr` serves each one that has no rate of its own."""
        return ({} if self.lr is None else {"lr": self.lr}) | with_prefix(self.params, name)

    def refused_changes(self, earlier: "Config") -> list[str]:
        """Name the changed parameters that a continued fit cannot take over."""
        optimizers = (recipe.optimizer for recipe in self.recipes.values())
        fixed = {*optimizers, "param_groups", "input_dtype", *self.fixed}
        changed = differences(earlier.params, self.params)
        refused = [key for key in changed if key in fixed or key.partition("__")[0] in self.recipes]
        later = differences(earlier.later, self.later)
        return refused + [key for key in later if key not in ("loss_weights", "skip_checks")]


_FIELDS = [field.name for field in dataclasses.fields(Config)]
_PARAMETERS = _FIELDS[_FIELDS.index("lr") :]


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """List the keys whose values differ."""
    return [key for key in {**before, **now} if not _same(before.get(key), now.get(key))]


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, np.ndarray | torch.Tensor) or isinstance(b, np.ndarray | torch.Tensor):
        return type(a) is type(b) and a.shape == b.shape and bool((a == b).all())
    return bool(a == b)
