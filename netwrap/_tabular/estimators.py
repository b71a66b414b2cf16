"""Ensembles of `TabularMLP` with a tuned recipe."""

from typing import Any

import torch
from sklearn.base import ClassifierMixin, RegressorMixin

from netwrap._ensembles.ensemble import BaseEnsemble
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._modules.tabular import TabularMLP
from netwrap.callbacks import EarlyStopping, LRScheduler


class BaseTabular(BaseEnsemble):
    folds = True

    categorical_features: Any
    device: str | torch.device

    def _recipe(self) -> dict[str, Any]:
        return {
            "module": TabularMLP,
            "optimizer": torch.optim.AdamW,
            "lr": 8e-3,
            "optimizer__betas": (0.9, 0.95),
            "callbacks": [LRScheduler("CosineAnnealingLR"), EarlyStopping()],
            "categorical_features": self.categorical_features,
            "device": self.device,
        }


class TabularClassifier(ClassifierMixin, BaseTabular):
    """A classifier for raw tables that is strong without settings."""

    def __init__(
        self,
        *,
        n_members: int = 8,
        categorical_features: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.categorical_features = categorical_features
        self.class_weight = class_weight
        self.device = device
        self.random_state = random_state

    def _template(self) -> NeuralNetClassifier:
        return NeuralNetClassifier(
            class_weight=self.class_weight, output="logits", **self._recipe()
        )


class TabularRegressor(RegressorMixin, BaseTabular):
    """A regressor for raw tables that is strong without settings."""

    def __init__(
        self,
        *,
        n_members: int = 8,
        categorical_features: Any = None,
        device: str | torch.device = "auto",
        random_state: Any = None,
    ) -> None:
        self.n_members = n_members
        self.categorical_features = categorical_features
        self.device = device
        self.random_state = random_state

    def _template(self) -> NeuralNetRegressor:
        return NeuralNetRegressor(scale_target=True, **self._recipe())
