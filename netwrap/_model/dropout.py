"""Switching dropout calls: off where a module ignores eval mode, and on for Monte Carlo dropout."""

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.graphs import call_on_graph, is_graph
from netwrap._utils.nested import map_tensors

# These hand their rate and their flag for training to a mode as keywords.
_BY_KEYWORD = (
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
)
# In these, the flag for training follows the rate, which is their first float.
_BY_POSITION = (torch.dropout, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_RATE_OF_MULTI_HEAD = 10  # positions of the argument `dropout_p`
_RATE_OF_DOT_PRODUCT = 4
_LAYERS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)


class DropoutSwitch(TorchFunctionMode):
    """Makes every dropout call inside it drop, or none."""

    def __init__(self, on: bool) -> None:
        super().__init__()
        self.on = on
        self.has_rate = False  # whether a call had a rate above 0
        self.was_on = False  # whether such a call would have dropped by itself

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BY_KEYWORD or func is F.multi_head_attention_forward:
            rate = kwargs["p"] if "p" in kwargs else args[_RATE_OF_MULTI_HEAD]
            self._note(rate, kwargs["training"])
            kwargs = {**kwargs, "training": self.on}
        elif func in _BY_POSITION:
            args, kwargs = self._with_flag(args, kwargs)
        elif func is F.scaled_dot_product_attention:
            args, kwargs = self._with_rate(args, kwargs)
        return func(*args, **kwargs)

    def _with_flag(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        at = next((i for i, value in enumerate(args) if type(value) is float), None)
        if "train" in kwargs:
            self._note(kwargs.get("p") if at is None else args[at], kwargs["train"])
            return args, {**kwargs, "train": self.on}
        if at is None:
            return args, kwargs
        self._note(args[at], args[at + 1])
        return (*args[: at + 1], self.on, *args[at + 2 :]), kwargs

    def _with_rate(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Attention has no flag for training: it drops whenever it gets a rate."""
        at = _RATE_OF_DOT_PRODUCT
        self._note(args[at] if len(args) > at else kwargs.get("dropout_p"), True)
        if self.on:
            return args, kwargs
        if len(args) > at:
            return (*args[:at], 0.0, *args[at + 1 :]), kwargs
        return args, {**kwargs, "dropout_p": 0.0}

    def _note(self, rate: float | None, training: bool) -> None:
        if rate:
            self.has_rate = True
            self.was_on = self.was_on or training


class WithDropout(nn.Module):
    """Leaves every layer's mode alone, so that nothing but dropout differs from a prediction."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with DropoutSwitch(on=True) as switch:
            if len(args) == 1 and is_graph(args[0]):  # which goes by the module's signature
                output = call_on_graph(self.module, args[0])
            else:
                output = self.module(*args, **kwargs)
        if not switch.has_rate:
            raise ValueError(
                "dropout=True would change nothing: in eval mode, the module calls no dropout "
                "with a rate above 0. Give it nn.Dropout or F.dropout(x, p, self.training); for "
                "the built-in MLP, set module__dropout."
            )
        return output


class EvalDropout:
    """Runs a module in eval mode without the dropout that stays on there, as `F.dropout(x)` does.

    The switch slows every torch call and keeps attention off its fast path. So each module's
    first run decides whether it needs one.
    """

    def __init__(self) -> None:
        self.needs_switch: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()

    def may_need_switch(self, module: nn.Module, params: Mapping[str, Any]) -> bool:
        """Tell whether `module` needs the switch, or has yet to show that it does not."""
        if module not in self.needs_switch and _means_to_drop(module):
            self.needs_switch[module] = False
        return self.needs_switch.get(module, True) and not _is_skipped(params)

    def run(
        self,
        module: nn.Module,
        function: Callable[[Any], Any],
        data: Any,
        device: torch.device,
        params: Mapping[str, Any],
        may_repeat: bool = True,
    ) -> Any:
        """Return `function(data)`, which calls `module`. Unless it `may_repeat`, it runs once."""
        if not self.may_need_switch(module, params):
            return function(data)
        if module not in self.needs_switch and may_repeat:
            return self._first_run(module, function, data, device)
        with DropoutSwitch(on=False) as switch:
            output = function(data)
        self.needs_switch.setdefault(module, switch.was_on)
        return output

    def _first_run(
        self, module: nn.Module, function: Callable[[Any], Any], data: Any, device: torch.device
    ) -> Any:
        spare = map_tensors(torch.clone, data)  # the module may work in place
        before = _generator_state(device)
        output = function(data)
        if torch.equal(_generator_state(device), before):
            self.needs_switch[module] = False
            return output
        # It has drawn numbers. If not for dropout, a second run draws the same ones.
        _set_generator_state(device, before)
        with DropoutSwitch(on=False) as switch:
            without_dropout = function(spare)
        self.needs_switch[module] = switch.was_on
        return without_dropout if switch.was_on else output


# A validation step may call further code than a prediction does, so each decides by itself.
IN_PREDICTION = EvalDropout()
IN_VALIDATION = EvalDropout()


def _is_skipped(params: Mapping[str, Any]) -> bool:
    skipped = params.get("skip_checks") or ()
    return skipped == "all" or "eval_dropout" in skipped


def _means_to_drop(module: nn.Module) -> bool:
    """Tell whether a dropout layer is subclassed or kept in training mode, as for Monte Carlo."""
    if isinstance(module, WithDropout):
        return True
    layers = [layer for layer in module.modules() if isinstance(layer, _LAYERS)]
    return any(layer.training or type(layer) not in _LAYERS for layer in layers)


def _generator_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_generator_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
