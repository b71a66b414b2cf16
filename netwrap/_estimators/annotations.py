"""The types of the estimators' parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

import numpy as np
from torch.optim import Optimizer

from netwrap._training.callback import Callback
from netwrap._utils.types import UserData


class Splitter(Protocol):
    """One of scikit-learn's splitters, such as `TimeSeriesSplit`."""

    def split(
        self, X: UserData, y: UserData, groups: UserData
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]: ...


# A class, a function or an instance of any type; for a criterion, also a dict or "module".
ComponentSpec: TypeAlias = object
OptimizerSpec: TypeAlias = Callable[..., Optimizer]
Callbacks: TypeAlias = Sequence[Callback | tuple[str, Callback]] | None
RandomState: TypeAlias = int | np.random.RandomState | None
Scorer: TypeAlias = str | Callable[..., float]
Scoring: TypeAlias = Scorer | Sequence[str] | Mapping[str, Scorer] | None
