"""Training and eval mode: which layer is in which, and who may switch them."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from netwrap._model.optimizers import at_eval_weights

Modes = dict[nn.Module, bool]  # whether each is in training mode; parents come first
_LONGEST_WAIT = 60  # seconds; the fit may itself be waiting for the thread that predicts


def layers_of(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """List modules and all inside them, parents first; `modules()` is too slow for `predict`."""
    layers = list(modules)
    for layer in layers:
        table = layer.__dict__.get("_modules")
        if table or table is None:
            children = layer.children() if table is None else table.values()
            layers += [child for child in children if child is not None]
    return layers


def _is_training(layer: nn.Module) -> bool:
    return getattr(layer, "training", False)  # a frozen TorchScript module has no mode


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Switch layers by their own `train`, which a class may have overridden."""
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
    singled_out = {
        c for p in layers if _is_training(p) for c in p.children() if not _is_training(c)
    }
    kept = (each for each in layers if each in singled_out or any(True for _ in each.parameters()))
    return {layer: _is_training(layer) for layer in kept if is_frozen(layer)}


class ModeLock:
    """Lets many threads predict, or one thread train or switch modes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.readers: list[int] = []
        self.stepping: list[Any] = []  # the optimizers that have modes, while in training mode

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Wait for the predictions of other threads, and keep new ones waiting."""
        with self.lock:
            while set(self.readers) - {threading.get_ident()}:
                time.sleep(0.001)
            yield

    def __reduce__(self) -> Any:
        return ModeLock, ()


class EvalMode:
    """Puts modules in eval mode for a while, then gives every layer its mode back."""

    __slots__ = ("_gate", "_modules", "_undo")

    def __init__(self, modules: Iterable[nn.Module], gate: ModeLock) -> None:
        self._modules, self._gate = list(modules), gate
        self._undo: contextlib.ExitStack[Any] | None = None

    def __enter__(self) -> None:
        if not self._gate.lock.acquire(timeout=_LONGEST_WAIT):
            raise RuntimeError(
                f"Another thread has been fitting this net for {_LONGEST_WAIT} s. Predict after "
                "the fit, with a copy made before it, or in a callback with ctx.forward."
            )
        try:
            layers = layers_of(self._modules)
            if any(map(_is_training, layers)):
                self._switch(layers)
            else:
                self._gate.readers.append(threading.get_ident())
        finally:
            self._gate.lock.release()

    def _switch(self, layers: list[nn.Module]) -> None:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._gate.exclusive())
            undo.enter_context(at_eval_weights(self._gate.stepping))
            undo.callback(set_modes, {layer: _is_training(layer) for layer in layers})
            for module in self._modules:
                with contextlib.suppress(NotImplementedError):  # an exported graph has one mode
                    module.eval()
            self._undo = undo.pop_all()

    def __exit__(self, *error: object) -> None:
        if self._undo is None:
            self._gate.readers.remove(threading.get_ident())
        else:
            self._undo.close()
