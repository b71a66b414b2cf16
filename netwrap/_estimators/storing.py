"""`save` and `load`."""

import os
from typing import Self

from netwrap._estimators.bridge import Bridge
from netwrap._storage import form
from netwrap._training import preparation


class Storing(Bridge):
    """The methods that write and read a net's file."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted state to one file, which is replaced only once the new one is whole.

        In a distributed fit, only the main worker writes.

        Parameters
        ----------
        path : str or path-like
        """
        model = self._fitted()
        if model.is_main:
            form.write(model, path)

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Take the fitted state from a file that `save` or a checkpoint wrote.

        No code from the file runs, so this estimator must describe the same architecture.

        Parameters
        ----------
        path : str or path-like

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the file is truncated, damaged, of a newer format or for another architecture.
            The estimator is then unchanged.
        """
        state, config = form.read(path), self._configure()
        task = self._new_task(config.params)
        schema = form.read_data(state, task, config, path)
        model = preparation.build_without_rows(config, task, schema, form.read_progress(state))
        self._check_model(model)
        form.restore(model, state, path)
        self._model = model
        return self
