"""Training and eval mode: which layer is in which, who may switch them, and dropout.

Dropout gets a switch of its own. It is turned off where a module's code ignores eval mode, and on
for Monte Carlo dropout.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.graphs import call_on_graph, is_graph
from netwrap._model.optimizers import at_eval_weights
from netwrap._model.seeds import set_torch_state, torch_state
from netwrap._utils.nested import map_tensors
from netwrap._utils.types import Nested, Params

Modes = dict[nn.Module, bool]  # whether each is in training mode; parents come first
_LONGEST_WAIT = 60  # seconds; the fit may itself be waiting for the thread that predicts
_POLL_INTERVAL = 0.001  # seconds; polling spares each prediction the cost of a notification


def layers_of(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """List modules and all inside them, parents first."""
    # For speed this reads torch's private table: `modules()` is too slow for a one-row `predict`.
    layers = list(modules)
    for layer in layers:  # which grows on the way
        table = layer.__dict__.get("_modules")
        if table is None:
            layers += layer.children()
        elif table:
            layers += [child for child in table.values() if child is not None]
    return layers


def _is_training(layer: nn.Module) -> bool:
    return getattr(layer, "training", False)  # a frozen TorchScript module has no mode


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Switch layers by their `train` method, which a class may have overridden."""
    for layer, training in modes.items():
        if _is_training(layer) != training:
            layer.train(training)


def is_frozen(layer: nn.Module) -> bool:
    """Tell whether nothing in `layer` is trained."""
    return not any(parameter.requires_grad for parameter in layer.parameters())


def chosen_modes(module: nn.Module) -> Modes:
    """Note the modes of the frozen layers, and of those that were singled out for eval mode."""
    layers = layers_of([module])
    if all(map(_is_training, layers)) and all(p.requires_grad for p in module.parameters()):
        return {}

    singled_out: set[nn.Module] = set()
    for parent in layers:
        if _is_training(parent):
            singled_out.update(child for child in parent.children() if not _is_training(child))

    modes = {}
    for layer in layers:
        # A layer without weights, such as dropout, would always pass for frozen.
        has_weights = next(layer.parameters(), None) is not None
        if (has_weights or layer in singled_out) and is_frozen(layer):
            modes[layer] = _is_training(layer)
    return modes


class ModeLock:
    """Lets many threads predict, or one thread train or switch modes."""

    def __init__(self) -> None:
        self.mutex = threading.RLock()
        self.readers: list[int] = []  # the thread of each prediction that is running
        self.stepping: list[Any] = []  # the optimizers that have modes, while in training mode

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for the predictions of other threads, and keep new ones waiting."""
        with self.mutex:
            while set(self.readers) - {threading.get_ident()}:
                time.sleep(_POLL_INTERVAL)
            yield

    def __reduce__(self) -> tuple[type["ModeLock"], tuple[()]]:
        return ModeLock, ()  # a copy starts unlocked


class EvalMode:
    """Puts modules in eval mode for a while, then gives every layer its mode back.

    For speed it is a class and no generator: every prediction enters it.
    """

    __slots__ = ("_lock", "_modules", "_undo")

    def __init__(self, modules: Iterable[nn.Module], lock: ModeLock) -> None:
        self._modules = list(modules)
        self._lock = lock
        self._undo: contextlib.ExitStack | None = None  # if it had to switch

    def __enter__(self) -> None:
        if not self._lock.mutex.acquire(timeout=_LONGEST_WAIT):
            raise RuntimeError(
                f"Another thread has been fitting this net for {_LONGEST_WAIT} s. Predict after "
                "the fit, with a copy made before it, or in a callback with ctx.forward."
            )
        try:
            layers = layers_of(self._modules)
            if any(map(_is_training, layers)):
                self._switch(layers)
            else:  # nothing changes, so other threads can predict at the same time
                self._lock.readers.append(threading.get_ident())
        finally:
            self._lock.mutex.release()

    def _switch(self, layers: list[nn.Module]) -> None:
        """Take the lock for this thread alone, and go to eval mode."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._lock.exclusive())
            undo.enter_context(at_eval_weights(self._lock.stepping))
            undo.callback(set_modes, {layer: _is_training(layer) for layer in layers})
            for module in self._modules:
                with contextlib.suppress(NotImplementedError):  # an exported graph has one mode
                    module.eval()
            self._undo = undo.pop_all()

    def __exit__(self, *error: object) -> None:
        if self._undo is None:
            self._lock.readers.remove(threading.get_ident())
        else:
            self._undo.close()


# Dropout

# A `TorchFunctionMode` gets the rate of these, and their flag for training, as keywords.
_FLAG_BY_KEYWORD = (
    F.dropout,
    F.dropout1d,
    F.dropout2d,
    F.dropout3d,
    F.alpha_dropout,
    F.feature_alpha_dropout,
)
RNN_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# In these, the flag for training follows the rate, which is their first float.
_FLAG_BY_POSITION = (torch.dropout, *RNN_KERNELS)
# The positions of the argument `dropout_p` in torch's two functions for attention.
_RATE_OF_MULTI_HEAD = 10
_RATE_OF_DOT_PRODUCT = 4
_DROPOUT_LAYERS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)

# The arguments of any of torch's functions.
TorchArgs = tuple[Any, ...]
TorchKwargs = dict[str, Any]


class DropoutSwitch(TorchFunctionMode):
    """Makes every dropout call inside it drop, or none."""

    def __init__(self, on: bool) -> None:
        super().__init__()
        self.on = on
        self.has_rate = False  # whether a call had a rate above 0
        self.was_on = False  # whether such a call would have dropped by itself

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: TorchArgs = (),
        kwargs: TorchKwargs | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        if func in _FLAG_BY_KEYWORD or func is F.multi_head_attention_forward:
            rate = kwargs["p"] if "p" in kwargs else args[_RATE_OF_MULTI_HEAD]
            self._note(rate, kwargs["training"])
            kwargs = {**kwargs, "training": self.on}
        elif func in _FLAG_BY_POSITION:
            args, kwargs = self._with_flag(args, kwargs)
        elif func is F.scaled_dot_product_attention:
            args, kwargs = self._with_rate(args, kwargs)
        return func(*args, **kwargs)

    def _with_flag(self, args: TorchArgs, kwargs: TorchKwargs) -> tuple[TorchArgs, TorchKwargs]:
        """Set the flag for training in a call of one of `_FLAG_BY_POSITION`."""
        rate_at = next((i for i, value in enumerate(args) if type(value) is float), None)
        if "train" in kwargs:
            rate = kwargs.get("p") if rate_at is None else args[rate_at]
            self._note(rate, kwargs["train"])
            return args, {**kwargs, "train": self.on}
        if rate_at is None:
            return args, kwargs
        flag_at = rate_at + 1
        self._note(args[rate_at], args[flag_at])
        return (*args[:flag_at], self.on, *args[flag_at + 1 :]), kwargs

    def _with_rate(self, args: TorchArgs, kwargs: TorchKwargs) -> tuple[TorchArgs, TorchKwargs]:
        """Set the rate of attention, which has no flag and drops whenever it gets a rate."""
        rate_at = _RATE_OF_DOT_PRODUCT
        is_positional = len(args) > rate_at
        rate = args[rate_at] if is_positional else kwargs.get("dropout_p")
        self._note(rate, training=True)
        if self.on:
            return args, kwargs
        if is_positional:
            return (*args[:rate_at], 0.0, *args[rate_at + 1 :]), kwargs
        return args, {**kwargs, "dropout_p": 0.0}

    def _note(self, rate: float | None, training: bool) -> None:
        if not rate:
            return
        self.has_rate = True
        if training:
            self.was_on = True


class WithDropout(nn.Module):
    """Runs a module with Monte Carlo dropout.

    It leaves every layer's mode alone, so that nothing but dropout differs from a prediction.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = False

    def forward(self, *args: Nested, **kwargs: Nested) -> Nested:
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

    The switch slows every torch call and keeps attention off its fast path. So, for speed, each
    module's first run decides whether it needs one.
    """

    def __init__(self) -> None:
        self.needs_switch: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()

    def may_need_switch(self, module: nn.Module, params: Params) -> bool:
        """Tell whether `module` needs the switch, or has yet to show that it does not."""
        if module not in self.needs_switch and _drops_on_purpose(module):
            self.needs_switch[module] = False
        return self.needs_switch.get(module, True) and not _is_check_skipped(params)

    def run(
        self,
        module: nn.Module,
        function: Callable[[Nested], Nested],
        data: Nested,
        device: torch.device,
        params: Params,
        may_repeat: bool = True,
    ) -> Nested:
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
        self,
        module: nn.Module,
        function: Callable[[Nested], Nested],
        data: Nested,
        device: torch.device,
    ) -> Nested:
        """Run without the switch; if that draws random numbers, once more with it."""
        untouched = map_tensors(torch.clone, data)  # the module may work in place
        state = torch_state(device)
        output = function(data)
        if torch.equal(torch_state(device), state):
            self.needs_switch[module] = False
            return output
        # If the numbers were not for dropout, the second run draws the same ones.
        set_torch_state(device, state)
        with DropoutSwitch(on=False) as switch:
            without_dropout = function(untouched)
        self.needs_switch[module] = switch.was_on
        return without_dropout if switch.was_on else output


# A validation step may call further code than a prediction does, so each decides by itself.
IN_PREDICTION = EvalDropout()
IN_VALIDATION = EvalDropout()


def _is_check_skipped(params: Params) -> bool:
    skipped = params.get("skip_checks")
    if not skipped:
        return False
    return skipped == "all" or "eval_dropout" in skipped


def _drops_on_purpose(module: nn.Module) -> bool:
    """Tell whether a dropout layer is subclassed or kept in training mode, as for Monte Carlo."""
    if isinstance(module, WithDropout):
        return True
    layers = [layer for layer in module.modules() if isinstance(layer, _DROPOUT_LAYERS)]
    return any(layer.training or type(layer) not in _DROPOUT_LAYERS for layer in layers)
