"""`save`, `load` and `trim`."""

import copy
import os
from typing import Any, BinaryIO, Self

from torch import nn

from netwrap._model.components import build_all
from netwrap._model.config import Config
from netwrap._model.model import Model
from netwrap._model.optimizers import match_parameters
from netwrap._storage import absent, entries, file, form, limits, plain
from netwrap._storage.form import State
from netwrap._training.callback import build_callbacks
from netwrap._training.setup import build_without_rows
from netwrap.callbacks import Freeze


class Storing:
    """The methods that write and read a net's file."""

    def save(
        self,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        training_state: bool = True,
        frozen: bool = True,
    ) -> None:
        """Write the fitted net to one file, which is replaced only once the new one is whole.

        In a distributed fit, only the main worker writes.

        Parameters
        ----------
        path : str, path-like or binary file object
        training_state : bool, default=True
            Whether to store the state of the optimizers and callbacks. Adam's is twice the size
            of the trained weights. Without it, they start afresh if training goes on.
        frozen : bool, default=True
            Whether to store the frozen weights and buffers that are still as ``module`` gives
            them. Without them, `load` checks that its own module has the same ones.

        Raises
        ------
        ValueError
            If the module has state that the file cannot hold.
        OSError
            If the write fails, or ``path`` is read-only or no regular file.
        """
        if self._fitted().is_main:
            state = self._describe(training_state, frozen)
            state["estimator"] = plain.for_estimator(self, self._stored_params(), not frozen)
            file.write(state, path, small=not frozen)

    def load(self, path: str | os.PathLike[str] | BinaryIO) -> Self:
        """Take the fitted state from a file that `save` or a checkpoint wrote.

        No code from the file runs, so this estimator must describe the same architecture.
        `netwrap.load` builds the estimator too.

        Parameters
        ----------
        path : str, path-like or binary file object

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the file is truncated, damaged, of a newer format, or for another architecture or
            other frozen weights. The estimator is then unchanged.
        """
        return self._restore(file.read(path), file.name_of(path))

    def trim(self) -> Self:
        """Drop the optimizers, callbacks and gradients of the fit, as for a small pickle.

        Predictions and the history stay. If training goes on, the others start afresh.

        Returns
        -------
        self
        """
        model = self._fitted()
        if self._trainer is not None:
            raise RuntimeError("A net cannot be trimmed during its fit.")
        model.optimizers, model.callbacks = {}, {}
        for module in model.modules.values():
            module.zero_grad()
        return self

    def _describe(self, training_state: bool, frozen: bool) -> State:
        model = self._fitted()
        params = self.get_params()
        lacking = (name for name, value in params.items() if absent.find(value))
        if any("optimizer" in name or name == "param_groups" for name in lacking):
            training_state = False  # it is that of a stand-in
        state = form.describe(model, params, training_state, None if frozen else _held_still(model))
        if state.get("frozen_bytes", 0) > limits.SLACK / 4 and not _has_own_code(model.config):
            return form.describe(model, params, training_state, None)  # `load` would not believe it
        return state

    def _stored_params(self) -> dict[str, Any]:
        """Return the parameters; those that made the components, as they were in the fit."""
        params, fitted = self.get_params(), self._fitted().config
        # What a file lacked stays so, although the model was built with a stand-in.
        lacking = {name.partition("__")[0] for name, x in params.items() if absent.find(x)}
        readable = {name: x for name, x in params.items() if name.partition("__")[0] not in lacking}
        readable |= {name: x for name, x in fitted.params.items() if name in lacking}
        for name in ("precision", *self._config(readable).refused_changes(fitted)):
            params.pop(name, None)
            params |= {name: fitted.params[name]} if name in fitted.params else {}
        return params

    def _restore(self, content: State, path: str) -> Self:
        state, config = form.checked(content, path), self._configure()
        task = form.stored_task(state, self._new_task(config.params))
        with entries.reading(path):
            schema, progress = form.read_data(state, task, config, path), form.read_progress(state)
            n_tensors = sum(map(len, state["components"].values()))
            schema.in_features(flattened=True)  # reads a table's encoding

        def load() -> Model:
            model = build_without_rows(config, copy.copy(task), schema, progress)
            self._check_model(model)
            form.restore(model, state, path)
            return model

        # Only the user's own code can bring weights that the file has left out.
        n_bytes = state["n_bytes"] + state.get("frozen_bytes", 0) * _has_own_code(config)
        model = limits.within(
            n_bytes, n_tensors, load, lambda: build_all(config.recipes, schema, task)
        )
        if model is None:
            raise form.mismatch(
                path, f"the network is far larger than the {n_bytes:,} bytes that it holds"
            )
        self._model = model
        return self


def _has_own_code(config: Config) -> bool:
    return bool(plain.for_file({name: x.spec for name, x in config.recipes.items()})["missing"])


def _held_still(model: Model) -> set[nn.Parameter]:
    """Find what `Freeze` froze, which requires gradients again after the fit."""
    held: set[nn.Parameter] = set()
    for each in (model.callbacks or build_callbacks(model.config.params)).values():
        if isinstance(each, Freeze):
            for pattern in [each.patterns] if isinstance(each.patterns, str) else each.patterns:
                held.update(match_parameters(model.modules, pattern))
    return held
