"""Saving a fit as it runs, and picking it up again."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from netwrap._checks.names import refuse
from netwrap._storage import counters, file, leftovers
from netwrap._storage.fingerprint import fingerprint
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import warn
from netwrap.callbacks._checks import check_count
from netwrap.callbacks._identity import fit_keys, is_reproduced, weights_of
from netwrap.callbacks._monitor import Monitor, comes_from_validation

BEST = "best.pt"
_PAUSES = (0.1, 0.3, 1.0, 3.0)  # seconds between the tries to replace a file that is in use
_EPOCH = re.compile(r"epoch-(\d{6,})\.pt")


class Checkpoint(Callback):
    """Save the estimator after each epoch, and resume a fit that was cut short.

    Each fit writes to a subfolder of its own, named after a hash of its data, its parameters and
    the code of your module. It holds ``epoch-000012.pt`` and so on, and ``best.pt``; ``load``
    reads them all.

    Parameters
    ----------
    dirname : str or path-like
        The folder of the subfolders. Fits and searches may share it.
    keep : int or None, default=1
        How many of the newest epochs to keep; ``None`` keeps all.
    monitor : str, optional
        A name in the history. ``best.pt`` holds the model at its best value.
    resume : bool, default=False
        Go on from this fit's newest checkpoint, up to ``max_epochs`` in total. A fit that has
        finished or stopped trains no more. If the code has changed, it warns and starts afresh
        in another subfolder. With ``False``, a fit that is run again replaces its checkpoints
        if it has a ``random_state``, and otherwise takes another subfolder.
    mode : {"auto", "min", "max"}, default="auto"
        The direction of ``monitor``, as in `EarlyStopping`.

    Attributes
    ----------
    folder_ : pathlib.Path
        This fit's subfolder.
    resumed_from_ : pathlib.Path or None
        The file that the last fit went on from.
    best_score_ : float or None
        The value of ``monitor`` in ``best.pt``.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     net = NeuralNetClassifier(callbacks=[Checkpoint(folder, resume=True)], lr=0.01)
    ...     for max_epochs in (10, 12):
    ...         net = net.set_params(max_epochs=max_epochs).fit(X, y)
    >>> net.callbacks_["Checkpoint"].resumed_from_.name, net.n_iter_
    ('epoch-000010.pt', 12)
    """

    run_stage = "report"

    folder_: Path
    resumed_from_: Path | None = None
    best_score_: float | None = None
    _key: str | None = None  # of the one fit that led to these weights, if there is one
    _branch: str | None = None  # the subfolder of a fit that went on with other data or settings
    _watched: list[str] | None = None
    _stamp: tuple[int, int] | None = None  # of the best.pt that `best_score_` is from
    _attributes: dict[str, Any] | None = None  # of the callbacks in the file to go on from
    _probe: dict[str, Any] | None = None  # what the model computes, while it is being saved

    def __init__(
        self,
        dirname: str | os.PathLike[str],
        keep: int | None = 1,
        monitor: str | None = None,
        resume: bool = False,
        *,
        mode: str = "auto",
    ) -> None:
        self.dirname = dirname
        self.keep = keep
        self.monitor = monitor
        self.resume = resume
        self.mode = mode

    @property
    def needs_validation(self) -> bool:
        return comes_from_validation(self.monitor)

    def on_fit_setup(self, ctx: Context) -> None:
        if not isinstance(self.dirname, str | os.PathLike):
            raise ValueError(f"Checkpoint's dirname must be a path, got {self.dirname!r}.")
        if "://" in os.fspath(self.dirname):
            raise ValueError(f"Checkpoint needs a local or mounted folder, got {self.dirname!r}.")
        check_count("Checkpoint", "keep", self.keep, none_ok=True)
        self.resumed_from_ = None
        root, keys = Path(os.path.expanduser(self.dirname)).absolute(), []
        if self._branch is None:
            keys = ctx.broadcast(fit_keys(ctx) if ctx.is_main else [])
            if not ctx.history:
                found = (key for key in keys if (root / key).exists())
                self._key = ctx.broadcast(next(found, keys[0]))
            elif str(self._key).partition("_")[0] not in keys:
                # No fresh fit leads to these weights, so none may find them and resume.
                origin = (keys[0], ctx.history, weights_of(ctx))
                self._key, self._branch = None, ctx.broadcast(f"continued-{fingerprint(origin)}")
        self.folder_ = root / str(self._branch or self._key)
        if ctx.history:
            return
        if self.resume and not ctx.is_partial:
            self._find(ctx, keys)
        else:
            self.folder_ = self._folder_to_fill(ctx)
        self._key = self.folder_.name

    def _folder_to_fill(self, ctx: Context) -> Path:
        """Take a new subfolder, or one of a run whose models this run will compute again."""
        is_repeatable = ctx.params["random_state"] is not None
        for folder in _siblings(self.folder_):
            if ctx.broadcast(ctx.is_main and _claim(folder)):
                break
            if is_repeatable and _holds_this_fit(ctx, folder):
                break
        return folder

    def _find(self, ctx: Context, keys: list[str]) -> None:
        """Take the last subfolder whose model the present code reproduces, or else a new one."""
        first = self.folder_
        numbered = first.parent.glob(f"{first.name}_*")
        last_to_first = sorted(numbered, key=lambda x: (len(x.name), x.name), reverse=True)
        refused = []
        for folder in ctx.broadcast([*last_to_first, first]):
            self.folder_ = folder
            is_own = self._resume(ctx)
            if is_own:
                return
            if is_own is False:
                refused.append(folder)
        self.folder_ = ctx.broadcast(next(x for x in _siblings(first) if x not in refused))
        patterns = (f"{key.partition('-')[0]}-*/epoch-*.pt" for key in keys)
        twin = next((path for each in patterns for path in first.parent.glob(each)), None)
        if ctx.is_main and refused:
            warn(
                f"Not resuming: the model in {refused[0]} no longer computes what it did when it "
                "was saved. Undo the edit of your code; or, if the module has state that is not "
                f"saved, give it get_extra_state. This fit starts afresh, in {self.folder_.name}."
            )
        elif ctx.is_main and twin and twin.parent != first:
            warn(
                f"Not resuming: {twin.parent} has a fit of the same data and parameters, but with "
                "other code or begun from another module instance. Undo the edit, or call "
                "torch.manual_seed before building the instance. This fit starts afresh."
            )

    def _resume(self, ctx: Context) -> bool | None:
        """Tell whether the subfolder is this fit's, if it has a model; if so, go on from there."""
        limit, (epochs, best) = (
            ctx.params["max_epochs"],
            (_epochs(self.folder_), self.folder_ / BEST),
        )
        usable = [path for n, path in reversed(epochs) if limit == "auto" or n <= limit]
        others = [path for _, path in epochs if path not in usable] + [best] * best.exists()
        usable, others = ctx.broadcast((usable, others))
        for path in (*usable, *others):
            try:
                content = file.read(path)
                if not ctx.broadcast(_is_reproduced(ctx, path, content)):
                    return False
                if path in usable:
                    self._attributes = content.get("callback_attributes")
                    ctx.load(path)
                    self.resumed_from_ = path
                return True
            except FileNotFoundError:  # a parallel run with another max_epochs has pruned it
                if ctx.n_workers > 1:
                    raise
            except ValueError as error:
                hint = "Delete that file to do without it."
                raise ValueError(f"Cannot resume: {error} {hint}") from error
        return None

    def _restore_attributes(self, ctx: Context) -> None:
        """Undo what the other callbacks' `on_train_begin` has reset: an unbroken fit has none."""
        stored, self._attributes = self._attributes or {}, None
        for name, callback in ctx.callbacks.items():
            lacking = counters.restore(callback, stored.get(name), ctx.device)
            if lacking and callback.run_stage != "report":
                refuse(
                    ctx.params,
                    "unsaved_state",
                    f"Cannot resume: the callback {name} made {', '.join(lacking)} in the course "
                    "of the fit, and a file makes no objects. Make them in __init__ or "
                    "on_train_begin, or give it state_dict and load_state_dict.",
                )

    def on_train_begin(self, ctx: Context) -> None:
        self._restore_attributes(ctx)
        self._monitor = watched = None
        if self.monitor is not None:
            self._monitor = Monitor(ctx, "Checkpoint", self.monitor, self.mode)
            watched = [self.monitor, self._monitor.mode]
        self._watched, self.best_score_, self._stamp = watched, None, None
        others = (each for each in ctx.callbacks.values() if each is not self)
        if any(isinstance(each, Checkpoint) and each.folder_ == self.folder_ for each in others):
            raise ValueError("Two Checkpoint callbacks of one fit need a dirname each.")
        if ctx.epoch > ctx.last_epoch:
            raise ValueError(
                f"The fit to resume has {ctx.epoch} epochs, more than the "
                f"{ctx.last_epoch} of max_epochs='auto'. Give max_epochs as a number."
            )
        self._is_best = False
        self._outdated: set[Path] = set()
        if ctx.is_main:
            self.folder_.mkdir(parents=True, exist_ok=True)
            for names in (BEST, "epoch-[0-9]*.pt"):
                leftovers.remove_leftovers(self.folder_, names)
            if not ctx.history and not self.resume:
                # Removed only once this run has a checkpoint of its own.
                self._outdated = {self.folder_ / BEST, *(path for _, path in _epochs(self.folder_))}
            self._read_best()
        self.best_score_ = ctx.broadcast(self.best_score_)

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self._monitor is None or not self._improves(
            ctx, self._monitor.after_validation(ctx, scores)
        ):
            return
        row = ctx.history[-1]
        self._is_best = "train_loss" in row  # the epoch is over: save once its row is whole
        if not self._is_best:
            ctx.history[-1] = dict(row)
            try:
                for name, value in scores.items():
                    ctx.history.record(name, value)
                self._save(ctx, BEST)
            finally:
                ctx.history[-1] = row

    def on_epoch_end(self, ctx: Context) -> None:
        # The best file comes first: a kill between the two then repeats the epoch.
        monitor = self._monitor
        is_best = monitor and (self._improves(ctx, monitor.after_epoch(ctx)) or self._is_best)
        self._is_best = False
        self._save(ctx, *[BEST] * bool(is_best), f"epoch-{ctx.epoch:06d}.pt")
        self._tidy(ctx)

    def on_train_end(self, ctx: Context) -> None:
        self._monitor = None
        if self.resumed_from_ is not None and not ctx.interrupted:
            self._tidy(ctx)  # the kill may have come just after the last write

    def state_dict(self) -> dict[str, Any]:
        best = {"watched": self._watched, "best_score": self.best_score_}
        return {"key": self._key, **best, "probe": self._probe}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._key, self._watched = state["key"], state["watched"]
        self.best_score_ = state["best_score"]

    def _improves(self, ctx: Context, value: float | None) -> bool:
        assert self._monitor is not None
        if ctx.is_main and not self._is_best:
            self._read_best()
        improves = value is not None and self._monitor.improves(value, self.best_score_)
        improves, self.best_score_ = ctx.broadcast(
            (improves, value if improves else self.best_score_)
        )
        return improves

    def _read_best(self) -> None:
        """Take the score to beat from the file, which a longer or parallel run may have written."""
        path = self.folder_ / BEST
        if self._watched and path not in self._outdated and _stamp(path) != self._stamp:
            self._stamp, self.best_score_ = _stamp(path), None
            with contextlib.suppress(OSError, ValueError):  # a damaged file is beaten by any
                state = _own_state(file.read(path))
                self.best_score_ = (
                    state["best_score"] if state.get("watched") == self._watched else None
                )

    def _save(self, ctx: Context, *names: str) -> None:
        self._probe = ctx.probe()
        try:
            for path in (self.folder_ / name for name in names):
                _save_patiently(ctx, path)
                self._outdated.discard(path)
                if path.name == BEST:
                    self._stamp = _stamp(path)
        finally:
            self._probe = None

    def _tidy(self, ctx: Context) -> None:
        if not ctx.is_main:
            return
        surplus = set(self._outdated)
        if self.keep is not None:  # later epochs belong to a run with a higher max_epochs
            surplus |= {
                *[path for n, path in _epochs(self.folder_) if n <= ctx.epoch][: -self.keep]
            }
        for path in surplus:
            with contextlib.suppress(OSError):  # a locked file is tried again after the next epoch
                path.unlink(missing_ok=True)
                self._outdated.discard(path)


def _epochs(folder: Path) -> list[tuple[int, Path]]:
    matches = ((_EPOCH.fullmatch(path.name), path) for path in folder.glob("epoch-*"))
    return sorted((int(match[1]), path) for match, path in matches if match)


def _siblings(first: Path) -> Iterator[Path]:
    """Yield the subfolders for fits that have one hash."""
    yield first
    for number in itertools.count(2):
        yield Path(f"{first}_{number}")


def _claim(folder: Path) -> bool:
    """Make a folder, unless it is there. Of runs that start together, only one succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _holds_this_fit(ctx: Context, folder: Path) -> bool:
    """Tell whether a subfolder has no model that the present code would not compute again."""
    epochs = _epochs(folder)
    if not epochs or ctx.n_workers > 1:  # the other workers need not see the folder
        return True
    try:
        newest = epochs[-1][1]
        return _is_reproduced(ctx, newest, file.read(newest))
    except (FileNotFoundError, ValueError):  # pruned by a parallel run, or damaged
        return True


def _is_reproduced(ctx: Context, path: Path, content: dict[str, Any]) -> bool:
    return is_reproduced(ctx, path, _own_state(content).get("probe"))


def _save_patiently(ctx: Context, path: Path) -> None:
    """Save, and wait a little for a reader: Windows does not replace a file that is open."""
    for pause in (*_PAUSES, None):
        try:
            ctx.save(path)
            return
        except PermissionError as error:
            if not path.exists():
                raise
            if pause is None:
                raise PermissionError(
                    f"{path} is locked or read-only, and cannot take the newer model: {error} "
                    "Release it, and run the fit again with resume=True."
                ) from error
            time.sleep(pause)


def _own_state(content: dict[str, Any]) -> dict[str, Any]:
    """Return the state of the `Checkpoint` that wrote a file, whatever its name was."""
    states = content.get("callbacks", {}).values()
    own = [each for each in states if isinstance(each, dict) and {"key", "watched"} <= set(each)]
    return max(own, key=lambda each: bool(each.get("probe")), default={})


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (status := path.stat()).st_ino, status.st_mtime_ns
    except OSError:
        return None
