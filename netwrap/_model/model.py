"""Predicting and evaluating with the parts that a fit has built."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from netwrap._data.batch import Batch
from netwrap._data.inputs import Arrays, Inputs, Items, Reader
from netwrap._data.lengths import labels_follow_rows, row_lengths
from netwrap._data.source import Source, as_weights
from netwrap._data.targets import Labels
from netwrap._model import inference
from netwrap._model.dropout import IN_VALIDATION, WithDropout
from netwrap._model.means import Observer, Output, as_output, epoch_means
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.parts import Parts
from netwrap._model.validation import Validation, current_observers
from netwrap._tasks.scanning import scan_targets
from netwrap._utils.nested import map_tensors


class Model(Parts):
    """The fitted state of an estimator, whose public attributes are views of it."""

    # Predicting

    def read(self, X: Any, reader: Reader | None = None) -> Inputs:
        """Wrap `X`, and check it against the first fit's input."""
        flattens = self.config.params["module"] is None
        is_table = self.runtime.casts.rule != "index" or self.schema.has_floats
        reader = reader or self.reader
        if self.task.listed and isinstance(X, list) and not self.schema.probed_shapes:
            reader = dataclasses.replace(reader, loader=reader.worker_options)  # it collated items
        return self.features.read(X, reader, self.schema, flattens, is_table)

    def outputs(self, X: Any, dropout: bool = False) -> inference.Outputs:
        """Run the module on `X`, a chunk at a time."""
        data = X if isinstance(X, Source | Inputs) else self.read(X)
        inputs = data.inputs if isinstance(data, Source) else data
        return self.run(data, self.chunk_rows(inputs), dropout)

    def run(
        self, data: Inputs | Source, size: int | None, dropout: bool = False
    ) -> inference.Outputs:
        """Run the module on rows that are read and checked."""
        module = WithDropout(self.components["module"]) if dropout else self.components["module"]
        outputs = inference.outputs(module, data, size, self.runtime, self.lock, self.config.params)
        if self.task.is_in_module:  # its losses are no predictions
            chunks = (
                (map_tensors(lambda x: x if x.ndim else None, x), n) for x, n in outputs.chunks
            )
            outputs = outputs._replace(chunks=chunks)
        if not (self.task.ragged or self.task.listed):
            return outputs
        rows = (data.inputs, data.rows()) if isinstance(data, Source) else (data, None)
        lengths = functools.partial(row_lengths, *rows) if self.task.ragged else None
        return outputs._replace(lengths=lengths, listed=self.task.listed)

    def predict(self, X: Any) -> Any:
        """Return what the task makes of the module's outputs."""
        return self.outputs(X).join(self.task.predictions)

    def chunk_rows(self, inputs: Inputs, for_loss: bool = False) -> int | None:
        """Resolve `predict_batch_size` for `inputs`."""
        config = self.config
        return self.schema.chunk_rows(
            inputs, config.predict_batch_size, config.batch_size, for_loss
        )

    # Evaluating

    def source(self, X: Any, y: Any, sample_weight: Any) -> Source:
        """Read rows to measure the model on."""
        inputs = X if isinstance(X, Inputs) else self.read(X)
        if y is None and isinstance(inputs, Arrays) and self.config.requires_y:
            raise ValueError("These rows came without targets: pass y (or y_val beside X_val).")
        source = Source(inputs, self.task, y, as_weights(sample_weight))
        if y is None and self.task.ignores_rows and isinstance(inputs, Items):
            source.leave_out_ignored(
                scan_targets(inputs, self.task, self.config.batch_size, None)[0]
            )
        if type(source.y) is Labels:
            labels_follow_rows(inputs, source.y, None, must=not self.task.is_in_module)
        return source

    def total_weight(self, batch: Batch) -> float | torch.Tensor:
        """Return the share of a batch among others."""
        return self.task.total_weight(self.loss, batch)

    def output_for(self, batch: Batch) -> Any:
        """Run the module on a batch, as the loss needs it."""
        if type(self.loss) is ModuleLoss:
            return self.loss.output(batch)
        return inference.call(self.components["module"], self.task.module_input(batch))

    def loss_of(self, y_pred: Any, batch: Batch) -> Any:
        """Return the loss of the module's output."""
        if type(self.loss) is ModuleLoss:
            return self.loss.of(y_pred, batch)
        return self.task.loss(self.loss, y_pred, batch)

    def compute_loss(self, batch: Batch) -> Output:
        """Run the module and the criterion."""
        y_pred = self.output_for(batch)
        return self.step_output(self.loss_of(y_pred, batch), y_pred)

    def step_output(self, loss: Any, y_pred: Any) -> Output:
        """Join a loss's entries and the output, which a module's own loss may have to amend."""
        entries, is_own = as_output(loss), type(self.loss) is ModuleLoss
        return {"y_pred": y_pred, **entries} if is_own else {**entries, "y_pred": y_pred}

    def valid_epoch(
        self, batches: Iterable[Batch], step: Callable[[Batch], Any] | None = None
    ) -> dict[str, float]:
        """Return the means of `step`, by default of `compute_loss`."""
        steps = ((batch, self.measure(step or self.compute_loss, batch)) for batch in batches)
        return epoch_means(steps, self.loss, self.total_weight, current_observers())

    def measure(self, step: Callable[[Batch], Any], batch: Batch) -> Any:
        """Take a step of validation, also without the dropout that ignores eval mode."""
        return IN_VALIDATION.run(
            self.components["module"],
            functools.partial(inference.with_gradients_if_needed, step),
            batch,
            self.runtime.device,
            self.config.params,
            may_repeat=not self.config.overrides("valid_step"),  # which may have side effects
        )

    def evaluate(
        self,
        validation: Validation,
        valid_epoch: Callable[[Iterable[Batch]], dict[str, float]] | None = None,
        predictor: Callable[["Model"], Any] = lambda model: model,
        observers: Sequence[Observer] = (),
    ) -> dict[str, float]:
        """Return the means and scores of one pass. Scorers get the `predictor` of a model."""
        size = self.chunk_rows(validation.source.inputs, for_loss=True)
        batches = validation.batches(size, self.runtime)
        with self.evaluating():
            with self.runtime.autocast(), validation.observed(observers):
                means = dict((valid_epoch or self.valid_epoch)(batches))
            return means | validation.scores(lambda known: predictor(self.lent(known)))
