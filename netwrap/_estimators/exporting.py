"""`to_module`, `encode` and `export`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from netwrap._checks.names import refuse
from netwrap._data.targets import objects
from netwrap._export import file
from netwrap._export.predictor import Predictor, is_container
from netwrap._model.copying import copy_instance
from netwrap._model.half import cast_around_frozen, half_layers
from netwrap._model.seeds import preserved_generators
from netwrap._tasks.classification import Classification
from netwrap._tasks.distributions import Quantiles
from netwrap._utils.filters import no_filters_left_behind
from netwrap._utils.nested import concatenate, map_leaves

_CPU = torch.device("cpu")


class Exports:
    """The methods that take a net or an ensemble out of scikit-learn."""

    _exported: ClassVar[tuple[str, ...]] = ("predict", "predict_proba")

    def to_module(self, method: str = "predict") -> nn.Module:
        """Return a differentiable module that computes a method, from the tensors of `encode`.

        Parameters
        ----------
        method : {"predict", "predict_proba", "predict_quantiles"}, default="predict"
            A classifier's ``"predict"`` gives positions in ``classes_``. A GAN has ``"sample"``,
            which takes the noise.

        Returns
        -------
        torch.nn.Module
            A copy in eval mode, on the CPU and without mixed precision, with the softmax or the
            target's scale inside. It takes the arguments that the net's own module takes.

        Raises
        ------
        ValueError
            If a subclass overrides the method, since the module would leave that code out.
        """
        self._check_method(method)
        self._check_overrides(method, self._first().get_params())
        return self._predictor(method)

    def encode(self, X: Any) -> Any:
        """Return what the module gets for ``X``: all rows as one batch, collated and cast.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        tensor, tuple or dict
            On the CPU: one argument, positional arguments or keyword arguments. A raw table gives
            ``(numbers, categories)``.
        """
        chunks = list(self._inputs(X, whole=not isinstance(X, DataLoader | IterableDataset)))
        try:
            return chunks[0] if len(chunks) == 1 else concatenate(chunks)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"The batches of X cannot be joined ({error}). Pass a Dataset, or a DataLoader "
                "whose one batch has all rows."
            ) from error

    @no_filters_left_behind()
    def export(self, path: str | os.PathLike[str], X: Any, method: str = "predict") -> None:
        """Write `to_module` to one file that takes any number of rows, and runs without netwrap.

        The file is checked against the estimator first. Its metadata has, as JSON under
        ``"netwrap"``, the method, the classes and the names of the inputs and outputs.

        Parameters
        ----------
        path : str or path-like
            Ends in ``.onnx``, which needs the ``onnx`` extra, or in ``.pt2``.
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
            An example. One row is enough; more rows make the check stricter.
        method : str, default="predict"
            As for `to_module`.

        Raises
        ------
        ValueError
            If the module cannot be exported, or the file's results differ. ``path`` is then left
            as it was.
        """
        self._check_method(method)
        target, task = file.destination(path), self._first()._fitted().task
        with preserved_generators(_CPU):  # a loader draws from them
            self._first()._settle(X)
            twin = self._in_full_precision()
            expected = twin._expected(method, X)
            chunks = list(self._inputs(X))
        if isinstance(task, Classification):
            if method == "predict" and not task.multilabel:
                expected = map_leaves(task.classes.searchsorted, expected)
            expected = objects(expected) if isinstance(expected, list) else expected
        metadata = {"method": method, **self._metadata()}
        file.export(target, twin._predictor(method), chunks, expected, metadata)

    def _check_method(self, method: str) -> None:
        offered = [name for name in self._exported if hasattr(self, name)]
        if isinstance(self._first()._fitted().task, Quantiles):
            offered.append("predict_quantiles")
        if method not in offered:
            raise ValueError(
                f"method must be one of {offered} for this {type(self).__name__}, got {method!r}."
            )

    def _check_overrides(self, method: str, params: Mapping[str, Any]) -> None:
        """Refuse a subclass's own code on the way to `method`. `export` has rows to compare on."""
        if getattr(getattr(self, method), "__module__", "").partition(".")[0] != "netwrap":
            refuse(
                params,
                "overridden_method",
                f"to_module would leave out {type(self).__name__}'s own {method}, and could give "
                "other results. Move what it changes into the module, or apply it to the output "
                "of to_module yourself.",
            )

    def _metadata(self) -> dict[str, Any]:
        model, metadata = self._first()._fitted(), dict[str, Any]()
        if (names := model.features.known.get("feature_names_in_")) is not None:
            metadata["feature_names"] = names.tolist()
        if isinstance(model.task, Classification):
            classes = model.task.classes  # dates would become whole numbers
            classes = classes.astype(str) if classes.dtype.kind in "mM" else classes
            metadata["classes"] = classes.tolist()
        if isinstance(model.task, Quantiles):
            metadata["quantiles"] = model.task.quantiles
        if model.schema.table:
            metadata |= {"inputs": ["numbers", "categories"], "encoding": model.schema.table}
        return metadata

    def _expected(self, method: str, X: Any) -> Any:
        return getattr(self, method)(X)

    # What a net and an ensemble do differently.

    def _first(self) -> "Exporting":
        """Return the net, or one that stands for all members."""
        raise NotImplementedError

    def _predictor(self, method: str) -> nn.Module:
        raise NotImplementedError

    def _inputs(self, X: Any, whole: bool = False) -> Iterator[Any]:
        """Yield the module's input for each chunk that `predict` would run, or for all rows."""
        raise NotImplementedError

    def _in_full_precision(self) -> Self:
        """Return a view that predicts as a file does: on the CPU, without autocast."""
        raise NotImplementedError


class Exporting(Exports):
    """A single net's part."""

    def _first(self) -> Self:
        return self

    def _predictor(self, method: str) -> nn.Module:
        if not self._fitted().task.knows_output:
            raise ValueError(
                "The net has seen no rows, so it does not know what its module's output "
                "means. Call predict once, or pass X to initialize."
            )
        return Predictor(self._fitted(), method)

    def _inputs(self, X: Any, whole: bool = False) -> Iterator[Any]:
        self._settle(X)
        twin = self._with(_Arguments().eval())
        twin.predict_batch_size = None if whole else self.predict_batch_size
        return (inputs for inputs, _ in twin._outputs(X).chunks)

    def _in_full_precision(self) -> Self:
        module = copy_instance(self._fitted().components["module"], to_cpu=True).cpu()
        if half_layers([module]):  # onnxruntime has few kernels for half precision
            module = copy_instance(module)  # the first copy shares the tensors on the CPU
            cast_around_frozen(module, torch.float32, keeps_half=False)
        return self._with(module)

    def _settle(self, X: Any) -> None:
        """Show rows to a module that has seen none, to find its casts and what its output means."""
        model = self._fitted()
        if not (model.schema.is_probed and model.task.knows_output):
            self._outputs(X)

    def _with(self, module: nn.Module) -> Self:
        model = self._ready().view()
        model.components["module"], model.schema = module, replace(model.schema, is_probed=True)
        model.runtime = replace(model.runtime, device=_CPU, mixed_dtype=None)
        return self._on(model)


class _Arguments(nn.Module):
    """Returns its input, so that `encode` takes the very way of `predict`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return kwargs or (args[0] if len(args) == 1 and not is_container(args[0]) else args)
