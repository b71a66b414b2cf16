"""Training the members, until the held-out loss, the clock or the user ends it."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from netwrap._ensembles.tables.recipe import (
    EPSILON,
    EpochSelection,
    ScheduleWithEMA,
    Selected,
    TimeIsUp,
    budget_for,
)
from netwrap._ensembles.tables.splits import Split
from netwrap._estimators.base import BaseNet
from netwrap._modules.tabular import TabularMLP
from netwrap._packs.fits import Fit
from netwrap._packs.scheduling import fit_many
from netwrap._utils.errors import ignoring_warnings, import_extra, warn
from netwrap._utils.types import UserData


class Trained(NamedTuple):
    """The members, at the epoch that their held-out rows have selected."""

    members: list[BaseNet]
    splits: list[Split]  # of those members; an early end may have left others untrained
    selected: Selected
    end: KeyboardInterrupt | None  # what has ended the training early


@dataclass(frozen=True)
class Training:
    """The settings of one fit."""

    data: Mapping[str, UserData]  # the arguments of a member's `fit`
    row_weight: np.ndarray  # of the rows of `X` in the loss
    loss: str
    n_targets: int  # of a regressor
    batch_size: int | str
    max_epochs: int | str
    deadline: float
    verbose: int

    def run(self, nets: Sequence[BaseNet], splits: Sequence[Split]) -> Trained:
        """Train a copy of each net on its split."""
        return self._train(nets, splits, None)

    def run_again(self, nets: Sequence[BaseNet], first: Trained) -> Trained:
        """Train on all rows, up to the point of the schedule that the `first` run has selected."""
        # The recipe validates. These losses are not looked at.
        split = Split(np.arange(len(self.row_weight)), first.splits[-1].held_out)
        return self._train(nets, [split] * len(nets), first)

    def _train(
        self, nets: Sequence[BaseNet], splits: Sequence[Split], first: Trained | None
    ) -> Trained:
        from sklearn.model_selection import check_cv  # slow to import

        weight = min((self._counted_weights(split.train) for split in splits), key=len)
        batch_size = None if self.batch_size == "auto" else int(self.batch_size)
        budget = budget_for(weight, batch_size, nets[0].get_params()["optimizer"])
        max_epochs = budget.max_epochs if self.max_epochs == "auto" else int(self.max_epochs)
        if first is not None:
            max_epochs = int(first.members[0].max_epochs)
        with self._progress_bar(len(nets), max_epochs) as on_epoch:
            selection = EpochSelection(self.loss, on_epoch, self.deadline)
            if first is not None:
                selection.stop_at(first.selected)
            fits = []
            for net, split in zip(nets, splits, strict=True):
                member = copy.copy(net).set_params(
                    batch_size=budget.batch_size,
                    # A mean over more targets has fainter gradients.
                    optimizer__eps=EPSILON / self.n_targets**0.5,
                    max_epochs=max_epochs,
                    valid_split="auto" if "X_val" in self.data else check_cv([split]),
                    callbacks=[ScheduleWithEMA(selection)],
                )
                fits.append(Fit(member, self.data))
            end = _fit_all(fits)

        if first is not None and end is not None:
            warn(
                "The training on all rows was cut short, so the members are those of the splits: "
                "they have not learned from the rows that cv only holds out. Give fit more time.",
                ConvergenceWarning,
            )
            return first._replace(end=end)
        if end is not None:
            selection.drop_stragglers()
        kept = [number for number, fit in enumerate(fits) if _is_among(fit.net, selection)]
        if not kept:
            assert end is not None
            raise end
        members = [fits[number].net for number in kept]
        if first is None:
            # Only of the built-in module is it known which layer gives the logits.
            calibrates = type(members[0].module_) is TabularMLP
            selected = selection.select(len(weight), calibrates=calibrates)
        else:
            selected = first.selected
        for net in members:
            selection.apply(selected, net)
            _forget_training(net)
        if isinstance(end, TimeIsUp) and not members[0].history_:
            warn("max_time has ended the fit within its first epoch.", ConvergenceWarning)
        return Trained(members, [splits[number] for number in kept], selected, end)

    def _counted_weights(self, rows: np.ndarray) -> np.ndarray:
        weight = self.row_weight[rows]
        return weight[weight > 0] if weight.any() else np.ones(1)  # `fit` refuses the latter

    @contextlib.contextmanager
    def _progress_bar(self, n_members: int, max_epochs: int) -> Iterator[Callable[[], object]]:
        """Yield the function to call after each epoch of each member."""
        if not self.verbose:
            yield lambda: None
            return
        # Training ends when the held-out loss does, so no total or remaining time would be true.
        layout = f"{n_members} nets: epoch {{n:.0f}} of at most {max_epochs} [{{elapsed}}]"
        with import_extra("tqdm", "progress").tqdm(bar_format=layout) as bar:
            yield lambda: bar.update(1 / n_members)


def _fit_all(fits: list[Fit]) -> KeyboardInterrupt | None:
    """Train the fits, and return what has ended that early."""
    try:
        # A member that stops early, as it should on noise, would advise on lr and scaling.
        with ignoring_warnings(ConvergenceWarning):
            for fit in fit_many(fits):
                if fit.error is not None:
                    raise fit.error
    except KeyboardInterrupt as interrupt:
        return interrupt
    return None


def _is_among(net: BaseNet, selection: EpochSelection) -> bool:
    model = net._current()
    return model is not None and model.progress.seed in selection.by_seed


def _forget_training(net: BaseNet) -> None:
    """Drop what is large: the callback holds all candidates, and a split has all rows."""
    net.set_params(callbacks=None, valid_split="auto")
    net._fitted().config = net._configure()
    net.trim()
