"""Members whose steps are taken together, as those of one batched model."""

import contextlib
import itertools
import math
import pickle
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._model.means import epoch_losses
from netwrap._model.seeds import enter_stream, preserved_generators
from netwrap._packs.audit import Audit
from netwrap._packs.eligibility import code_state, describe, fewest_members
from netwrap._packs.fits import Unpackable
from netwrap._packs.gradients import Tensors, batched_forward
from netwrap._packs.losses import batched_loss
from netwrap._packs.member import Member
from netwrap._packs.updates import Update, scatter, take_steps
from netwrap._training.update import clip_factor
from netwrap._utils.nested import concatenate, map_tensors


def train(members: Sequence[Member]) -> None:
    """Train members of one kind to their ends. If this raises, none of them is of use.

    When too few are left for a pack, each goes on by itself.
    """
    device, table = members[0].model.runtime.device, None
    fewest, state = fewest_members(members[0].trainer), code_state(members[0].trainer)
    with preserved_generators(device), torch.enable_grad(), contextlib.ExitStack() as stack:
        for member in members:
            stack.callback(member.close)
            member.start()
        while True:
            for member in members:
                member.finish()
            members = [member for member in members if member.unfinished]
            if len(members) >= fewest:
                table = table or _Table(members)
                Pack(members, table, state).train_until_one_is_due()
            elif members:
                trainer = members[0].trainer
                with members[0].on_its_own():
                    trainer.end_epoch(trainer.train(trainer.begin_epoch()))
            else:
                return


class _Table:
    """The rows of all members, each fold once."""

    def __init__(self, members: Sequence[Member]) -> None:
        parts: list[Batch] = []
        starts: dict[Any, int] = {}
        self.start_of = {}
        for member in members:
            key = id(member.data), describe(vars(member.model.task))
            if key not in starts:
                source, starts[key] = member.trainer.fit.source, sum(part.n_rows for part in parts)
                rows = np.arange(len(source.inputs))  # type: ignore[arg-type]
                parts.append(member.model.runtime.place(source.take(rows)))
            self.start_of[member] = starts[key]
        self.X, self.y, self.weight = concatenate([(p.X, p.y, p.weight) for p in parts])

    def take(self, rows: torch.Tensor) -> Any:
        """Return inputs, targets and weights for a matrix of rows."""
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

    def __init__(self, members: Sequence[Member], table: _Table, state: Any) -> None:
        self.members, self.table, self.first = members, table, members[0]
        self.state = state  # of every member's code before training
        self.device = self.first.model.runtime.device
        self.audit = None if self.first.model.progress.step else Audit(self.first.model)
        self.forward = batched_forward(self.first.module, table.X)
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
        clips = [member.trainer.stepper.clip for member in members]
        limits = [math.inf if clip is None else clip for clip in clips]
        self.clips = self.weights.new_tensor(limits) if any(clips) else None
        self._slices: dict[tuple[int, int], Tensors] = {}

    def _stack(self) -> None:
        trained = [[own[name] for name in self.trained] for own in self._tensors]
        flat = torch.cat([parameter.flatten() for own in trained for parameter in own])
        self.weights = flat.view(len(trained), -1)
        self.grads = torch.zeros_like(self.weights)
        self.updates = []
        for member, own, row, grads in zip(
            self.members, trained, self.weights, self.grads, strict=True
        ):
            for parameter, view, grad in zip(
                own, scatter(row, own), scatter(grads, own), strict=True
            ):
                parameter.data, parameter.grad = view, grad
            self.updates.append(Update(member.optimizer, own, row, grads))
        self.fixed = {}
        for name in self._tensors[0].keys() - self.trained:
            self.fixed[name] = torch.stack([own[name] for own in self._tensors])
            for tensors, view in zip(self._tensors, self.fixed[name], strict=True):
                tensors[name].data = view

    def train_until_one_is_due(self) -> None:
        """Train for whole epochs, then give the members their own tensors back."""
        with warnings.catch_warnings():
            # vmap runs an operation that it cannot batch in a loop, which gains nothing.
            warnings.filterwarnings("error", "There is a performance drop")
            while not any(member.is_due for member in self.members):
                self._epoch()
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
            generator.manual_seed(torch.initial_seed())
        if not all(epochs):
            raise Unpackable("an epoch has no batch")
        rows = np.zeros((len(epochs), max(sum(map(len, batches)) for batches in epochs)), np.int64)
        for member, batches, own in zip(self.members, epochs, rows, strict=True):
            order = np.concatenate(batches)
            own[: len(order)] = order + self.table.start_of[member]
        with self._without_side_effects():
            means = self._steps(epochs, torch.from_numpy(rows).to(self.device))
        if self.audit is not None and self.audit.objection:
            raise Unpackable(self.audit.objection)
        for member, generator, mean in zip(self.members, self.generators, means, strict=True):
            if member.trainer.fit.validation is not None:  # it may draw random numbers
                enter_stream(member.model.progress.seed, len(member.model.history), self.device)
                if self.device.type == "cpu":
                    torch.set_rng_state(generator.get_state())
            with member.on_its_own():
                member.trainer.end_epoch({"loss": mean})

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
                    batch = rows[a:b, start : start + size]
                    losses[step, a:b], weights[step, a:b] = self._backward(a, b, batch)
                a = b
            active = [position for position, size in enumerate(sizes) if size]
            take_steps([self.updates[position] for position in active])
            for position in active:
                self.members[position].trainer.stepper.count_step("optimizer")
            start += self.first.trainer.fit.batching.size or 0
        return epoch_losses(self.first.model.loss, losses, weights)

    def _backward(self, a: int, b: int, rows: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Put the gradients of the members from `a` to `b` in place; return losses and weights."""
        X, y, weight = self.table.take(rows)
        output, backward = self.forward(self._slice(a, b), X, self.generators[a:b])
        losses, weights = batched_loss(self.first.model, output, y, weight, rows.shape[1])
        grads = backward(losses.sum())
        parts = [grads[name].reshape(b - a, -1) for name in self.trained]
        joined = torch.cat(parts, 1, out=self.grads[a:b])
        if self.audit is not None and not self.audit.is_done:
            X, y, weight = map_tensors(lambda x: x[0], self.table.take(rows[:1]))
            self.audit.run(Batch(X, y, weight, rows.shape[1]), self.generators[0], joined[0])
        if self.clips is not None:
            joined.mul_(clip_factor(joined.norm(dim=1), self.clips[a:b])[:, None])
        return losses.detach(), weights

    def _slice(self, a: int, b: int) -> Tensors:
        """Return the tensors of the members from `a` to `b`, by name."""
        if (a, b) not in self._slices:
            like = [self._tensors[0][name] for name in self.trained]
            parts = self.weights[a:b].split([tensor.numel() for tensor in like], 1)
            leaves = [
                part.view(b - a, *tensor.shape).detach().requires_grad_()
                for part, tensor in zip(parts, like, strict=True)
            ]
            fixed = {name: tensor[a:b] for name, tensor in self.fixed.items()}
            self._slices[a, b] = fixed | dict(zip(self.trained, leaves, strict=True))
        return self._slices[a, b]

    @contextlib.contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Refuse what only the first member's Python objects would see, or all would share."""

        def generators() -> Any:
            return pickle.dumps((np.random.get_state(), torch.get_rng_state().numpy()))

        drawn = generators()
        yield
        if code_state(self.first.trainer) != self.state:
            raise Unpackable("the module or the criterion changes its attributes while it runs")
        if generators() != drawn:
            raise Unpackable("training draws from a global random generator")
