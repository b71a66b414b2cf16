"""Members whose steps are taken together, as those of one batched model."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._capture.guard import Guard
from netwrap._data.batch import Batch
from netwrap._data.inputs import Arrays
from netwrap._model.means import epoch_losses
from netwrap._model.seeds import enter_stream, set_torch_state, torch_state
from netwrap._model.update import clip_factor
from netwrap._packs import eligibility
from netwrap._packs.draws import Generators, Randomness
from netwrap._packs.fits import Unpackable
from netwrap._packs.matrix import WeightMatrix, take_steps
from netwrap._packs.member import Member
from netwrap._packs.numbers import numbers_of_all
from netwrap._packs.replay import AsOneCall, Replayed
from netwrap._packs.safeguards import Audit, EpochChecks, refusing_loops
from netwrap._packs.vmap import (
    BatchedModule,
    Losses,
    batched_gradients,
    batched_losses,
    relative_weights,
)
from netwrap._training.kernels import uses_cheaper_kernels
from netwrap._utils.nested import concatenate, map_tensors

# A step whose batch sizes come again this many steps later, or more, is recorded at once: it will
# be replayed often enough to pay for that.
_STEPS_TO_REPAY_RECORDING = 3

Epoch = list[np.ndarray]  # the rows of each of one member's batches
Means = dict[str, list[float]]  # of each entry of the loss, for each member


class _Table:
    """The rows of all members, each fold once. Narrower inputs are padded with zeros."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.offsets: list[int] = []  # where the rows of each member start
        folds: list[Batch] = []
        offset_of_fold: dict[Hashable, int] = {}
        for member in members:
            # The same data gives other rows if its targets or its columns are encoded otherwise.
            task = eligibility.describe(vars(member.model.task))
            key = (id(member.data), task, member.model.reader.table)
            if key not in offset_of_fold:
                offset_of_fold[key] = sum(fold.n_rows for fold in folds)
                folds.append(_all_rows(member))
            self.offsets.append(offset_of_fold[key])

        inputs = [fold.X for fold in folds]
        self.padded_width: int | None = None
        if len({member.kind.row_shapes for member in members}) > 1:
            width = max(X.shape[1] for X in inputs)
            inputs = [F.pad(X, (0, width - X.shape[1])) for X in inputs]
            self.padded_width = width
        self.X = concatenate(inputs)
        self.y, self.weight = concatenate([(fold.y, fold.weight) for fold in folds])

    def take(self, rows: Tensor) -> Batch:
        """Return the batch for a vector of rows, or all members' batches for a matrix."""
        flat = rows.flatten()

        def select(column: Tensor) -> Tensor:
            return column.index_select(0, flat).unflatten(0, rows.shape)

        X = map_tensors(select, self.X)
        y = map_tensors(select, self.y)
        weight = map_tensors(select, self.weight)
        return Batch(X, y, weight, rows.shape[-1])


def _all_rows(member: Member) -> Batch:
    """Return all rows that a member's `fit` got, as its batches count the held-out ones too."""
    source = member.trainer.fit.source
    assert isinstance(source.inputs, Arrays)
    return member.model.runtime.place(source.take(np.arange(len(source.inputs))))


class Pack:
    """Takes the steps of `members`, whose trainers do all else as in a plain fit.

    No batch is padded: at each step, neighbours whose batches have one size go together. So some
    methods work on the members from `start` to `stop`.
    """

    def __init__(self, members: Sequence[Member], shared_state: list[Guard]) -> None:
        self.members = members
        self.first = members[0]  # whose code runs for all
        self.device = self.first.model.runtime.device
        self.table = _Table(members)
        self.matrix = WeightMatrix(members, self.table.padded_width)
        self.generators = Generators(self.device, len(members))
        self.checks = EpochChecks(members, shared_state)
        self.is_audited = self.first.model.progress.step > 0  # by an earlier pack
        self._passes: dict[tuple[int, int, int], Replayed] = {}  # by start, stop and batch size
        self._entry_names: list[str] = []  # of the loss, in the order in which a pass returns them

        # One number for each member, or `None` if no member needs it.
        weights = self.matrix.weights
        self._max_norms: Tensor | None = None
        self._mean_weights: Tensor | None = None
        clips = [member.trainer.stepper.clip for member in members]
        if any(clips):
            max_norms = [math.inf if clip is None else clip for clip in clips]
            self._max_norms = weights.new_tensor(max_norms)
        mean_weights = [member.trainer.fit.mean_weight or 0.0 for member in members]
        if any(mean_weights):
            self._mean_weights = weights.new_tensor(mean_weights)

    def train_until_one_is_due(self, after_hooks: Callable[[], None]) -> None:
        """Train for whole epochs, then give the members their own tensors back.

        `after_hooks` runs as each member has begun or ended an epoch, and may refuse to go on.
        """
        with refusing_loops():
            while not any(member.is_due for member in self.members):
                epochs = self._begin_epoch(after_hooks)
                self.checks.require_unchanged_members()
                with self.checks.refusing_side_effects():
                    means = self._take_steps(epochs)
                self._end_epoch(means, after_hooks)
        self._passes.clear()  # they refer to the pack, and would keep its memory
        self.matrix.release()

    # An epoch

    def _begin_epoch(self, after_hooks: Callable[[], None]) -> list[Epoch]:
        """Open each member's epoch, and draw its batches."""
        epochs = []
        states = []
        for member in self.members:
            rng = member.trainer.begin_epoch()
            after_hooks()
            fit = member.trainer.fit
            epochs.append(fit.batching.batch_indices(fit.source, rng))
            # `begin_epoch` has seeded the global generator, which the next member's seeds again.
            states.append(torch_state(self.device))
        self.generators.set_states(states)
        if not all(epochs):
            raise Unpackable("an epoch has no batch")
        return epochs

    def _rows_in_table(self, epochs: list[Epoch]) -> Tensor:
        """Return a matrix with each member's rows in their order. No step reads the filling."""
        orders = [np.concatenate(batches) for batches in epochs]
        rows = np.zeros((len(orders), max(map(len, orders))), np.int64)
        for position, order in enumerate(orders):
            rows[position, : len(order)] = order + self.table.offsets[position]
        return torch.from_numpy(rows).to(self.device)

    def _take_steps(self, epochs: list[Epoch]) -> Means:
        """Take an epoch's steps."""
        rows = self._rows_in_table(epochs)
        sizes_by_member = [map(len, batches) for batches in epochs]
        # A member whose epoch is over has batches of size 0.
        sizes_by_step = list(itertools.zip_longest(*sizes_by_member, fillvalue=0))
        batch_weights = self.matrix.weights.new_zeros(len(sizes_by_step), len(epochs))
        entries: dict[str, Tensor] = collections.defaultdict(
            lambda: torch.zeros_like(batch_weights)
        )
        updates = self.matrix.updates
        batch_size = self.first.trainer.fit.batching.size or 0  # `None` makes a single step

        for step, sizes in enumerate(sizes_by_step):
            first_row = step * batch_size
            stop = 0
            for size, neighbours in itertools.groupby(sizes):
                start = stop
                stop += len(list(neighbours))
                if size == 0:
                    continue
                key = (start, stop, size)
                if key not in self._passes:
                    is_common = sizes in sizes_by_step[step + _STEPS_TO_REPAY_RECORDING :]
                    self._passes[key] = self._new_pass(start, stop, is_common)
                batches = rows[start:stop, first_row : first_row + size]
                weight, *values = self._passes[key](batches)
                for name, value in zip(self._entry_names, values, strict=True):
                    entries[name][step, start:stop] = value
                batch_weights[step, start:stop] = weight
            self.is_audited = True

            active = [position for position, size in enumerate(sizes) if size]
            take_steps([updates[position] for position in active])
            for position in active:
                self.members[position].trainer.stepper.count_step("optimizer")
        return {name: self._means(name, values, batch_weights) for name, values in entries.items()}

    def _means(self, name: str, values: Tensor, batch_weights: Tensor) -> list[float]:
        loss = self.first.model.loss
        if loss.sums and name != "loss":  # only the loss itself counts as a sum
            values = values * batch_weights
        return epoch_losses(loss, values, batch_weights)

    def _new_pass(self, start: int, stop: int, is_common: bool) -> Replayed:
        backward = functools.partial(self._compute_gradients, start, stop)
        # The audits of the first step must not get on the tape.
        return Replayed(backward, at_once=is_common and self.is_audited)

    def _end_epoch(self, means: Means, after_hooks: Callable[[], None]) -> None:
        """Validate and record each member's epoch."""
        for position, member in enumerate(self.members):
            if member.trainer.fit.validation is not None:  # it may draw random numbers
                enter_stream(member.model.progress.seed, len(member.model.history), self.device)
                set_torch_state(self.device, self.generators.state_of(position))
            with member.catching_errors():
                member.trainer.end_epoch({name: values[position] for name, values in means.items()})
            after_hooks()

    # The forward and backward pass, which is recorded and replayed

    def _compute_gradients(
        self, start: int, stop: int, rows: Tensor, as_one_call: AsOneCall
    ) -> list[Tensor]:
        """Put some members' gradients in the matrix. Return batches' weights, then entries."""
        batch = self.table.take(rows)
        audits = self._begin_audits(start, stop, rows)

        tensors = self.matrix.stacked_tensors(start, stop)
        entries, batch_weights = self._losses(range(start, stop), tensors, batch, as_one_call)
        trained = [tensors[name] for name in self.matrix.trained_names]
        self.matrix.store_gradients(start, stop, batched_gradients(entries["loss"], trained))

        for position, audit in audits.items():
            audit.check(entries["loss"][position - start])
            self.checks.shared_state.append(audit.shared_state)
        self._scale_gradients(start, stop, batch, batch_weights)
        if self._entry_names and self._entry_names != list(entries):
            raise Unpackable("the entries of the loss differ from batch to batch")
        self._entry_names = list(entries)
        return [torch.as_tensor(batch_weights), *(value.detach() for value in entries.values())]

    def _losses(
        self, positions: range, tensors: dict[str, Tensor], batch: Batch, as_one_call: AsOneCall
    ) -> Losses:
        first = self.first
        cheaper_kernels = uses_cheaper_kernels(first.model)
        randomness = Randomness(self.generators, positions, as_one_call, cheaper_kernels)
        padded_names = None if self.table.padded_width is None else self.matrix.padded_names
        batched = BatchedModule(first.module, tensors, randomness, padded_names)
        own_net = self.checks.shared_net.stand_in(first.net) if first.has_own_loss else None
        with numbers_of_all(first.module, [self.members[each].module for each in positions]):
            return batched_losses(first.model, own_net, batched, batch)

    def _scale_gradients(
        self, start: int, stop: int, batch: Batch, batch_weights: Tensor | int
    ) -> None:
        """Weigh and clip the gradients, as the step of a plain fit does."""
        if self._mean_weights is not None:
            means = self._mean_weights[start:stop]
            factors = relative_weights(self.first.model, batch, batch_weights, means)
            self.matrix.grads[start:stop].mul_(factors[:, None])
        if self._max_norms is not None:
            grads = self.matrix.grads[start:stop]
            factors = clip_factor(grads.norm(dim=1), self._max_norms[start:stop])
            grads.mul_(factors[:, None])

    def _begin_audits(self, start: int, stop: int, rows: Tensor) -> dict[int, Audit]:
        """At the first step, let some members take it by themselves. Return audits by position."""
        if self.is_audited:
            return {}
        # `vmap` can be right for the first member alone, so the last one is checked too.
        positions = {stop - 1}
        if start == 0:
            positions.add(0)
        audits = {}
        for position in sorted(positions):
            member = self.members[position]
            batch = self.table.take(rows[position - start])
            if self.table.padded_width is not None:
                width = member.kind.row_shapes[0][0]
                X = batch.X[:, :width].contiguous()
                batch = Batch(X, batch.y, batch.weight, batch.n_rows)
            audits[position] = Audit(member, batch, self.generators.state_of(position))
        return audits
