"""Fitted attributes that read and write the model, so that there is one truth."""

from typing import Any, Protocol

from netwrap._data.features import FEATURES
from netwrap._history.history import History
from netwrap._model.model import Model


class _Owner(Protocol):
    def _current(self) -> Model | None: ...
    def _fitted(self) -> Model: ...


class View:
    """`name_`: a component, an optimizer, the history, the callbacks or a fact of the features."""

    def __init__(self, attribute: str) -> None:
        self.attribute = attribute
        self.name = attribute.removesuffix("_")

    def __get__(self, owner: _Owner | None, kind: type | None = None) -> Any:
        if owner is None:
            return self
        model = owner._current()
        if model is None:
            if self.attribute in vars(owner):  # set before any fit
                return vars(owner)[self.attribute]
            model = owner._fitted()  # which raises
        if self.name in model.components:
            return model.components[self.name]
        if self.name in ("history", "callbacks"):
            return getattr(model, self.name)
        if self.attribute not in FEATURES:
            return model.optimizers.get(self.name)
        if self.attribute not in model.features.known:
            raise AttributeError(f"The X of this fit had no {self.attribute}.")
        return model.features.known[self.attribute]

    def __set__(self, owner: _Owner, value: Any) -> None:
        model = owner._current()
        if model is None:
            vars(owner)[self.attribute] = value
        elif self.attribute in FEATURES:
            model.features.known[self.attribute] = value
        elif self.name == "history":
            model.history = value if isinstance(value, History) else History(value or ())
        elif self.name == "callbacks":
            model.callbacks = value if isinstance(value, dict) else dict(value or ())
        elif value is not self.__get__(owner):
            model.replace(self.name, value)

    def __delete__(self, owner: _Owner) -> None:
        model = owner._fitted()
        if self.name in model.components:
            raise AttributeError(f"{self.attribute} is part of the model; assign another instead.")
        self.__set__(owner, None)
        model.features.known.pop(self.attribute, None)
