"""An estimator's parameters, read once."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from netwrap._model.components import Recipe
from netwrap._model.parameters import describe_parameter
from netwrap._utils.params import same_value, stock_defaults, with_prefix
from netwrap._utils.types import Params


@dataclass(frozen=True, kw_only=True)
class Config:
    """All that the engine knows of an estimator."""

    # The kind of estimator
    estimator_type: type
    recipes: Mapping[str, Recipe]  # by component
    overridden: frozenset[str] = frozenset()  # the steps that user code replaces
    requires_y: bool = False
    min_steps: int = 200  # for max_epochs="auto"
    train_entries: tuple[str, ...] = ("loss",)  # of the stock training step
    valid_entries: tuple[str, ...] = ("loss",)
    # The user's callback objects by name, each with its parameters as the fit's copy got them.
    given_callbacks: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    # All parameters, the prefixed ones too. A field that is named as a parameter holds its value.
    params: Params
    lr: float | None
    param_groups: Sequence[tuple[str, Params]] | None
    max_epochs: int | str
    batch_size: int | None
    shuffle: bool
    predict_batch_size: int | str | None
    max_batches_per_epoch: int | None
    valid_split: Any
    validate_every_steps: int | None
    scoring: object
    accumulate_batches: int
    clip_grad_norm: float | None
    device: str | torch.device
    precision: str
    input_dtype: str
    allow_nan: bool
    compile: bool | str
    distributed: bool
    random_state: int | np.random.RandomState | None

    # Only some estimators have these.
    batch_groups: bool = False
    class_weight: Mapping[object, float] | str | None = None
    loss_weights: Mapping[str, float] | None = None
    categorical_features: Sequence[str | int] | np.ndarray | None = None
    text_features: Sequence[str | int] | np.ndarray | None = None

    @classmethod
    def of(cls, params: Params, estimator_type: type, **kind: Any) -> Self:
        """Read `params`. `kind` has the other fields that describe the kind of estimator."""
        stock = stock_defaults(estimator_type)
        values = {}
        for field in dataclasses.fields(cls):
            if field.name not in stock:
                continue
            if field.name in params:
                values[field.name] = params[field.name]
            elif field.default is dataclasses.MISSING:
                raise TypeError(
                    f"{estimator_type.__name__}.__init__ must take **kwargs and pass them to "
                    f"super().__init__, or else it hides parameters such as {field.name}."
                )
        return cls(estimator_type=estimator_type, params=params, **values, **kind)

    def overrides(self, *steps: str) -> bool:
        """Tell whether user code replaces any of `steps`."""
        return not self.overridden.isdisjoint(steps)

    @property
    def has_stock_loss(self) -> bool:
        """Whether netwrap's own code leads from the module's output to the training loss."""
        return not self.overrides("get_loss", "compute_loss", "train_step")

    @property
    def compiles_at_once(self) -> bool:
        """Whether `compile` is true, and neither false nor "auto"."""
        return bool(self.compile) and self.compile != "auto"

    def optimizer_settings(self, name: str) -> dict[str, Any]:
        """Return an optimizer's arguments; `lr` serves each one that has no rate of its own."""
        settings = with_prefix(self.params, name)
        if self.lr is None:
            return settings
        return {"lr": self.lr, **settings}

    def refused_changes(self, earlier: "Config") -> list[str]:
        """Name the changed parameters that a continued fit cannot take over."""
        changed = differences(earlier.params, self.params)
        return [name for name in changed if not self._may_change(name)]

    def _may_change(self, name: str) -> bool:
        # The table does not know the components and optimizers that a subclass declares.
        is_optimizer = any(recipe.optimizer == name for recipe in self.recipes.values())
        if is_optimizer or name.partition("__")[0] in self.recipes:
            return False
        return describe_parameter(self.estimator_type, name).may_change


def differences(before: Params, now: Params) -> list[str]:
    """List the keys whose values differ."""
    return [key for key in {**before, **now} if not same_value(before.get(key), now.get(key))]
