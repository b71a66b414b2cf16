"""Several optimizers as one, for parameter groups that name their own."""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from netwrap._utils.types import State


class CombinedOptimizer(Optimizer):
    """Steps its `parts` in turn. A schedule sees the groups of all, in their order."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        # torch's own way to set up an optimizer whose groups exist already.
        self.__setstate__({"parts": list(parts), "defaults": _shared_defaults(parts)})

    parts: list[Optimizer]

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        """The groups of all parts."""
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        """The state of all parts, by parameter."""
        return _States(self.parts)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Step each part."""
        for part in self.parts:
            if "momentum" not in part.defaults:
                _take_momentum_as_beta(part)
            part.step()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the first part."""
        self.parts[0].add_param_group(param_group)

    def state_dict(self) -> State:
        """Return the state of each part, with its kind."""
        return {"kinds": self.kinds(), "parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: State) -> None:
        """Take back what `state_dict` returned."""
        if state_dict["kinds"] != self.kinds():
            raise ValueError(f"The state is that of {state_dict['kinds']}, not of {self.kinds()}.")
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)

    def kinds(self) -> list[str]:
        """Name the class of each part."""
        return [type(part).__name__ for part in self.parts]

    def __getstate__(self) -> State:
        return {"parts": self.parts, "defaults": self.defaults}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts})"


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """List the optimizers that do the work."""
    return optimizer.parts if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def rates_of(optimizer: Optimizer) -> dict[str, float | None]:
    """Return the history's rates: `lr` of the first group, and one for each further optimizer."""
    rates: dict[str, float | None] = {}
    for part in parts_of(optimizer):
        name = f"lr_{type(part).__name__.lower()}" if rates else "lr"
        rate = part.param_groups[0].get("lr")
        rates.setdefault(name, None if rate is None else float(rate))
    return rates


def _shared_defaults(parts: Sequence[Optimizer]) -> dict[str, Any]:
    """Return the first part's defaults, of the options that all have. Schedules read them."""
    first = parts[0].defaults
    shared = {key: x for key, x in first.items() if all(key in part.defaults for part in parts)}
    has_momentum = all({"momentum", "betas"} & part.defaults.keys() for part in parts)
    if has_momentum and "betas" not in shared:
        shared.setdefault("momentum", first.get("momentum"))
    return shared


def _take_momentum_as_beta(part: Optimizer) -> None:
    """A schedule that cycles the momentum sets it under one name in all groups."""
    for group in part.param_groups:
        if "momentum" in group and "betas" in group:
            group["betas"] = (group["momentum"], *group["betas"][1:])


class _States(MutableMapping[Tensor, Any]):
    """A view that keeps each parameter's state in the part that trains it."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts = parts

    def _holder(self, parameter: Tensor) -> MutableMapping[Tensor, Any]:
        for part in self.parts:
            if parameter in part.state:
                return part.state
        for part in self.parts:
            if any(parameter is each for group in part.param_groups for each in group["params"]):
                return part.state
        raise KeyError("No optimizer has this parameter.")

    def __contains__(self, parameter: object) -> bool:
        return any(parameter in part.state for part in self.parts)

    def __getitem__(self, parameter: Tensor) -> Any:
        return self._holder(parameter)[parameter]

    def __setitem__(self, parameter: Tensor, state: Any) -> None:
        self._holder(parameter)[parameter] = state

    def __delitem__(self, parameter: Tensor) -> None:
        del self._holder(parameter)[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        return (parameter for part in self.parts for parameter in part.state)

    def __len__(self) -> int:
        return sum(len(part.state) for part in self.parts)
