"""Seeing what users' code does: its torch calls, and the autograd graph that they leave."""

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode


class Call(NamedTuple):
    """One call of a torch function."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class WatchCalls(TorchFunctionMode):
    """Tells `listener` of each torch call inside it."""

    def __init__(self, listener: Callable[[Call], None]) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.listener(Call(getattr(func, "__name__", ""), args, kwargs or {}, result))
        return result


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors among a call's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


def graph_behind(tensor: torch.Tensor, ends: Collection[Node] = ()) -> set[Node]:
    """Return the nodes that a gradient of `tensor` would pass. It stops at `ends`."""
    nodes = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if node in ends:
            continue
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return seen


def weights_behind(tensor: torch.Tensor) -> set[nn.Parameter]:
    """Return the parameters that `tensor` would give a gradient."""
    leaves = (getattr(node, "variable", None) for node in graph_behind(tensor))
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}


class HiddenWeights:
    """A listener that finds weights inside an `autograd.Function` that has no backward pass.

    Autograd is off inside such a function, as in a reentrant checkpoint. It gets a backward pass
    only if one of its inputs requires a gradient; the weights that it uses do not count. Weights
    under the user's own `no_grad` are left alone, as they are meant to get no gradient.
    """

    def __init__(self) -> None:
        self.cut_off: list[nn.Parameter] = []
        self._is_on = True  # whether autograd was on after the last call
        self._is_inside = False
        self._used: list[nn.Parameter] = []
        self._results: list[weakref.ref[torch.Tensor]] = []

    def __call__(self, call: Call) -> None:
        was_on = self._is_on
        self._is_on = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        if self._is_on:
            self.finish()
        elif was_on and "set_grad_enabled" not in call.name:  # nobody has switched it off
            self._is_inside = True
        if self._is_inside and call.name != "__get__":
            weights = (x for x in tensors_in(call.args) if isinstance(x, nn.Parameter))
            self._used += [weight for weight in weights if weight.requires_grad]
            computed = (x for x in tensors_in(call.result) if not x.requires_grad)
            self._results += map(weakref.ref, computed)

    def finish(self) -> None:
        """Judge the function that has just returned: autograd marks its outputs afterwards."""
        alive = (x for x in (result() for result in self._results) if x is not None)
        if not any(x.requires_grad for x in alive):
            self.cut_off += self._used
        self._is_inside = False
        self._used = []
        self._results = []
