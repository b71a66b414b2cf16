"""Members whose steps are taken together, as those of one batched model."""

import contextlib
import functools
import itertools
import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from netwrap._capture.guard import Guard
from netwrap._data.batch import Batch
from netwrap._model.means import epoch_losses
from netwrap._model.seeds import enter_stream, preserved_generators
from netwrap._model.update import clip_factor
from netwrap._packs import eligibility
from netwrap._packs.audit import Audit
from netwrap._packs.changes import ModuleSnapshot
from netwrap._packs.differences import for_all, pad_weights, unpad_weights
from netwrap._packs.dropout import global_state, make_global
from netwrap._packs.eligibility import code_state, describe
from netwrap._packs.fits import Unpackable
from netwrap._packs.forward import Tensors, batched_forward
from netwrap._packs.losses import batched_loss, relative_weights
from netwrap._packs.member import Member
from netwrap._packs.replay import Outside, Replayed
from netwrap._packs.updates import Update, scatter, take_steps
from netwrap._utils.errors import filtering_warnings
from netwrap._utils.nested import concatenate, map_tensors


def train(members: Sequence[Member]) -> None:
    """Train members of one kind to their ends. If this raises, none of them is of use.

    When too few are left for a pack, each goes on by itself.
    """
    device = members[0].model.runtime.device
    shared_state: list[Guard] = []  # the first pack's audit fills it
    with preserved_generators(device), torch.enable_grad(), contextlib.ExitStack() as stack:
        for member in members:
            member.start(stack)
        while True:
            for member in members:
                member.finish()
            members = [member for member in members if member.unfinished]
            if len(members) >= eligibility.FEWEST_MEMBERS:
                Pack(members, shared_state).train_until_one_is_due()
            elif members:
                trainer = members[0].trainer
                with members[0].on_its_own():
                    rng = trainer.begin_epoch()
                    trainer.end_epoch(trainer.train_epoch(trainer.batches(rng)))
            else:
                return


class _Table:
    """The rows of all members, each fold once. Narrower tables are padded with zeros."""

    def __init__(self, members: Sequence[Member]) -> None:
        parts: list[Batch] = []
        starts: dict[Any, int] = {}
        self.start_of = {}
        for member in members:
            key = id(member.data), describe(vars(member.model.task)), member.model.reader.table
            if key not in starts:
                source, starts[key] = member.trainer.fit.source, sum(part.n_rows for part in parts)
                rows = np.arange(len(source.inputs))  # type: ignore[arg-type]
                parts.append(member.model.runtime.place(source.take(rows)))
            self.start_of[member] = starts[key]
        inputs, self.is_padded = [p.X for p in parts], len({m.row_shapes for m in members}) > 1
        if self.is_padded:
            width = max(X.shape[1] for X in inputs)
            inputs = [F.pad(X, (0, width - X.shape[1])) for X in inputs]
        self.X = concatenate(inputs)
        self.y, self.weight = concatenate([(p.y, p.weight) for p in parts])

    def take(self, rows: torch.Tensor) -> Any:
        """Return inputs, targets and weights for a vector or a matrix of rows."""
        flat = rows.flatten()
        return [
            map_tensors(lambda x: x.index_select(0, flat).unflatten(0, rows.shape), columns)
            for columns in (self.X, self.y, self.weight)
        ]


class Pack:
    """Holds the weights of `members` as the rows of one matrix, of which their own are views.

    So each member's callbacks, optimizer and validation work on it as in a fit of its own.
    No batch is padded: at each step, neighbours whose batches have one size go together.
    """

    def __init__(self, members: Sequence[Member], shared_state: list[Guard]) -> None:
        self.shared_state = shared_state
        self.members, self.table, self.first = members, _Table(members), members[0]
        self.device = self.first.model.runtime.device
        self.is_audited = self.first.model.progress.step > 0
        self.generators = [torch.Generator(self.device) for _ in members]
        self._tensors = [
            {**dict(each.module.named_parameters()), **dict(each.module.named_buffers())}
            for each in members
        ]
        self.trained = [name for name, tensor in self._tensors[0].items() if tensor.requires_grad]
        if not self.trained:
            raise Unpackable("the module has nothing to train")
        with torch.no_grad():
            self._stack()
        self._snapshots = [ModuleSnapshot(member.module) for member in members]
        self._modes: set[tuple[bool, ...]] = set()  # of all members in all epochs
        clips = [member.trainer.stepper.clip for member in members]
        limits = [math.inf if clip is None else clip for clip in clips]
        self.clips = self.weights.new_tensor(limits) if any(clips) else None
        self._ones = self.weights.new_ones(len(members))
        means = [member.trainer.fit.mean_weight or 0.0 for member in members]
        self._mean_weights = self.weights.new_tensor(means) if any(means) else None
        self._backwards: dict[tuple[int, int, int], Replayed] = {}

    def _stack(self) -> None:
        trained = [[own[name] for name in self.trained] for own in self._tensors]
        self.shapes = {name: [own[name].shape for own in self._tensors] for name in self.trained}
        self.padded = [name for name, shapes in self.shapes.items() if len(set(shapes)) > 1]
        if self.padded and not self.table.is_padded:
            raise Unpackable("the members' weights differ in shape")
        self.sizes = sizes = [max(map(math.prod, shapes)) for shapes in self.shapes.values()]
        self.weights = trained[0][0].new_zeros(len(trained), sum(sizes))
        self.grads = torch.zeros_like(self.weights)
        self.updates = []
        for member, own, row, grads in zip(
            self.members, trained, self.weights, self.grads, strict=True
        ):
            for parameter, view, grad in zip(
                own, scatter(row, sizes, own), scatter(grads, sizes, own), strict=True
            ):
                parameter.data, parameter.grad = view.copy_(parameter), grad
            self.updates.append(Update(member.optimizer, own, row, grads, sizes))
        self.fixed = {}
        for name in self._tensors[0].keys() - self.trained:
            self.fixed[name] = torch.stack([own[name] for own in self._tensors])
            for tensors, view in zip(self._tensors, self.fixed[name], strict=True):
                tensors[name].data = view

    def train_until_one_is_due(self) -> None:
        """Train for whole epochs, then give the members their own tensors back."""
        # vmap runs an operation that it cannot batch in a loop, which gains nothing.
        with filtering_warnings("error", Warning, "There is a performance drop"):
            while not any(member.is_due for member in self.members):
                self._epoch()
        self._backwards.clear()  # they refer to the pack, and would keep its memory
        for update, own in zip(self.updates, self._tensors, strict=True):
            update.release()
            for tensor in own.values():
                tensor.data, tensor.grad = tensor.data.clone(), None

    def _epoch(self) -> None:
        epochs = []
        for member, generator in zip(self.members, self.generators, strict=True):
            trainer = member.trainer
            epochs.append(
                trainer.fit.batching.batch_indices(trainer.fit.source, trainer.begin_epoch())
            )
            generator.set_state(global_state(self.device))
        if not all(epochs):
            raise Unpackable("an epoch has no batch")
        rows = np.zeros((len(epochs), max(sum(map(len, batches)) for batches in epochs)), np.int64)
        for member, batches, own in zip(self.members, epochs, rows, strict=True):
            order = np.concatenate(batches)
            own[: len(order)] = order + self.table.start_of[member]
        self._require_unchanged_members()
        with self._without_side_effects():
            means = self._steps(epochs, torch.from_numpy(rows).to(self.device))
        for member, generator, mean in zip(self.members, self.generators, means, strict=True):
            if member.trainer.fit.validation is not None:  # it may draw random numbers
                enter_stream(member.model.progress.seed, len(member.model.history), self.device)
                make_global(generator)
            with member.on_its_own():
                member.trainer.end_epoch({"loss": mean})

    def _require_unchanged_members(self) -> None:
        """Refuse what `train` or validation has changed, and the steps would miss."""
        for member, snapshot in zip(self.members, self._snapshots, strict=True):
            if snapshot.has_own_train:
                has_changed = (
                    snapshot.has_changed() or code_state(member.trainer) != member.code_state
                )
            else:  # only validation runs the user's code between epochs
                has_changed = member.trainer.fit.validation is not None and snapshot.has_changed()
            if has_changed:
                raise Unpackable("the module changes its attributes between epochs")
            self._modes.add(snapshot.modes())
        if len(self._modes) > 1:
            raise Unpackable("the members or the epochs keep different layers in eval mode")

    def _steps(self, epochs: list[list[np.ndarray]], rows: torch.Tensor) -> list[float]:
        """Take an epoch's steps, and return each member's mean loss."""
        sizes_by_step = list(itertools.zip_longest(*[map(len, p) for p in epochs], fillvalue=0))
        losses, weights = self.weights.new_zeros(2, len(sizes_by_step), len(epochs))
        start = 0
        for step, sizes in enumerate(sizes_by_step):
            a = 0
            for size, run in itertools.groupby(sizes):
                b = a + len(list(run))
                if size:
                    if (a, b, size) not in self._backwards:
                        backward = functools.partial(self._backward, a, b)
                        is_common = self.is_audited and sizes in sizes_by_step[step + 3 :]
                        self._backwards[a, b, size] = Replayed(backward, at_once=is_common)
                    batch = rows[a:b, start : start + size]
                    losses[step, a:b], weights[step, a:b] = self._backwards[a, b, size](batch)
                a = b
            self.is_audited = True
            active = [position for position, size in enumerate(sizes) if size]
            take_steps([self.updates[position] for position in active])
            for position in active:
                self.members[position].trainer.stepper.count_step("optimizer")
            start += self.first.trainer.fit.batching.size or 0
        return epoch_losses(self.first.model.loss, losses, weights)

    def _backward(self, a: int, b: int, rows: torch.Tensor, outside: Outside) -> list[torch.Tensor]:
        """Put the gradients of the members from `a` to `b` in place; return losses and weights."""
        X, y, weight = self.table.take(rows)
        # `vmap` can be right for the first member alone, so the last one is checked too.
        audits = (
            {}
            if self.is_audited
            else {i: self._audit(i, rows[i - a]) for i in {0, b - 1} if i >= a}
        )
        tensors, modules = self._slice(a, b), [member.module for member in self.members[a:b]]
        padded, generators = self.padded if self.table.is_padded else None, self.generators[a:b]
        with for_all(self.first.module, modules):
            output = batched_forward(self.first.module, tensors, X, generators, outside, padded)
        losses, weights = batched_loss(self.first.model, output, y, weight, rows.shape[1])
        leaves = [tensors[name] for name in self.trained]
        grads = torch.autograd.grad(losses, leaves, self._ones[a:b].to(losses), allow_unused=True)
        if any(grad is None for grad in grads):
            raise Unpackable("the loss does not depend on all trainable parameters")
        for name, grad, place in zip(
            self.trained, grads, self.grads[a:b].split(self.sizes, 1), strict=True
        ):
            if name in self.padded:
                unpad_weights(grad, self.shapes[name][a:b], place)
            else:
                place.view(grad.shape).copy_(grad)
        for position, audit in audits.items():
            audit.check(losses[position - a])
            self.shared_state.append(audit.shared_state)
        if self._mean_weights is not None:
            means = self._mean_weights[a:b]
            factors = relative_weights(self.first.model, y, weights, rows.shape[1], means)
            self.grads[a:b].mul_(factors[:, None])
        if self.clips is not None:
            joined = self.grads[a:b]
            joined.mul_(clip_factor(joined.norm(dim=1), self.clips[a:b])[:, None])
        return [losses.detach(), torch.as_tensor(weights)]

    def _audit(self, position: int, rows: torch.Tensor) -> Audit:
        X, y, weight = self.table.take(rows)
        if self.table.is_padded:
            X = X[:, : self.members[position].row_shapes[0][0]].contiguous()
        batch = Batch(X, y, weight, len(rows))
        return Audit(self.members[position].model, batch, self.generators[position])

    def _slice(self, a: int, b: int) -> Tensors:
        """Return the tensors of the members from `a` to `b`, by name."""
        tensors = {name: tensor[a:b] for name, tensor in self.fixed.items()}
        for name, part in zip(self.trained, self.weights[a:b].split(self.sizes, 1), strict=True):
            if name in self.padded:
                stack = pad_weights(part, self.shapes[name][a:b], self.table.X.shape[1])
            else:
                stack = part.view(b - a, *self.shapes[name][0])
            tensors[name] = stack.detach().requires_grad_()
        return tensors

    @contextlib.contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Refuse what only the first member's Python objects would see, or all would share."""

        def generators() -> Any:
            return pickle.dumps((np.random.get_state(), torch.get_rng_state().numpy()))

        drawn = generators()
        yield
        if code_state(self.first.trainer) != self.first.code_state:
            raise Unpackable("the module or the criterion changes its attributes while it runs")
        for guard in self.shared_state:
            if change := guard.change():
                raise Unpackable(f"the step reads something that changes during the fit ({change})")
        if generators() != drawn:
            raise Unpackable("training draws from a global random generator")
