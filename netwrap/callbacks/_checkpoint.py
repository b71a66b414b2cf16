"""Saving a fit as it runs, and resuming it.

A fit's subfolder is named by a hash of the fit, its key. Fits that have one key and must not share
their files get the subfolders `key`, `key_2`, `key_3` and so on. As the hash cannot see all code,
each file also holds a probe: what the model computes on a few rows. A fit resumes from a file only
if it reproduces that probe.

In a distributed fit the main worker's view of the folder counts, and is broadcast to the others.
"""

import contextlib
import enum
import itertools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from netwrap._checks.catalog import refuse
from netwrap._storage import atomic, counters, file
from netwrap._storage.fingerprint import fingerprint
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import warn
from netwrap._utils.types import State
from netwrap.callbacks._identity import fit_keys, is_reproduced, weights_of
from netwrap.callbacks._monitor import Monitor, comes_from_validation
from netwrap.callbacks._rules import check_count

BEST = "best.pt"
_EPOCH_FILE = re.compile(r"epoch-(\d{6,})\.pt")
_RETRY_PAUSES = (0.1, 0.3, 1.0, 3.0)  # seconds between the tries to replace a file that is in use


class _Found(enum.Enum):
    """What a subfolder turns out to hold."""

    NOTHING = enum.auto()
    THIS_FIT = enum.auto()
    OTHER_FIT = enum.auto()  # a model that the present code does not reproduce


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
    _key: str | None = None  # the subfolder of the one fit that led to these weights, if one did
    _branch: str | None = None  # the subfolder of a fit that went on with other data or settings
    _watched: list[str] | None = None  # the name and direction that `best_score_` belongs to
    _stamp: tuple[int, int] | None = None  # of the best.pt that `best_score_` is from
    _attributes: State | None = None  # of the user's callbacks, in the file to resume from
    _probe: State | None = None  # what the model computes, while it is being saved
    # Set by `on_train_begin`:
    _monitor: Monitor | None
    _is_best: bool  # whether best.pt is due at the end of this epoch
    _outdated: set[Path]  # an earlier run's files, removed once this run has a checkpoint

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

        root = Path(os.path.expanduser(self.dirname)).absolute()
        keys: list[str] = []
        if self._branch is None:
            keys = ctx.broadcast(fit_keys(ctx) if ctx.is_main else [])
            self._choose_key(ctx, root, keys)
        name = self._key if self._branch is None else self._branch
        self.folder_ = root / str(name)
        if ctx.history:  # a continued fit has its model already
            return

        if self.resume and not ctx.is_partial:
            self._resume_or_start_afresh(ctx, keys)
        else:
            self.folder_ = _folder_for_new_run(ctx, self.folder_)
        self._key = self.folder_.name

    def on_train_begin(self, ctx: Context) -> None:
        self._restore_callback_attributes(ctx)
        self._monitor = None
        watched = None
        if self.monitor is not None:
            self._monitor = Monitor(ctx, "Checkpoint", self.monitor, self.mode)
            watched = [self.monitor, self._monitor.mode]
        self._watched = watched
        self.best_score_ = None
        self._stamp = None

        for other in ctx.callbacks.values():
            is_other_checkpoint = other is not self and isinstance(other, Checkpoint)
            if is_other_checkpoint and other.folder_ == self.folder_:
                raise ValueError("Two Checkpoint callbacks of one fit need a dirname each.")
        if ctx.epoch > ctx.last_epoch:
            raise ValueError(
                f"The fit to resume has {ctx.epoch} epochs, more than the "
                f"{ctx.last_epoch} of max_epochs='auto'. Give max_epochs as a number."
            )

        self._is_best = False
        self._outdated = set()
        if ctx.is_main:
            self._prepare_folder(ctx)
            self._read_best_score()
        self.best_score_ = ctx.broadcast(self.best_score_)

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self._monitor is None:
            return
        value = self._monitor.after_validation(ctx, scores)
        if not self._update_best_score(ctx, self._monitor, value):
            return
        is_epoch_over = "train_loss" in ctx.history[-1]
        self._is_best = is_epoch_over  # then it is saved once the epoch's row is complete
        if not is_epoch_over:
            self._save_best_within_epoch(ctx, scores)

    def on_epoch_end(self, ctx: Context) -> None:
        # The best file comes first: a kill between the two then repeats the epoch.
        names = []
        if self._monitor is not None:
            value = self._monitor.after_epoch(ctx)
            has_improved = self._update_best_score(ctx, self._monitor, value)
            if has_improved or self._is_best:
                names.append(BEST)
        names.append(f"epoch-{ctx.epoch:06d}.pt")
        self._is_best = False
        self._save(ctx, names)
        self._remove_old_files(ctx)

    def on_train_end(self, ctx: Context) -> None:
        self._monitor = None
        if self.resumed_from_ is not None and not ctx.interrupted:
            self._remove_old_files(ctx)  # the kill may have come just after the last write

    def state_dict(self) -> State:
        return {
            "key": self._key,
            "watched": self._watched,
            "best_score": self.best_score_,
            "probe": self._probe,
        }

    def load_state_dict(self, state: State) -> None:
        self._key = state["key"]
        self._watched = state["watched"]
        self.best_score_ = state["best_score"]

    # Finding the subfolder, and resuming

    def _choose_key(self, ctx: Context, root: Path, keys: list[str]) -> None:
        """Set `_key` to one of `keys`, the fit's names in each format; or else set `_branch`."""
        if not ctx.history:
            existing = [key for key in keys if (root / key).exists()]
            self._key = ctx.broadcast(existing[0] if existing else keys[0])
            return
        key_without_number = str(self._key).partition("_")[0]
        if key_without_number not in keys:
            # No fresh fit leads to these weights, so none may find them and resume.
            origin = (keys[0], ctx.history, weights_of(ctx))
            self._branch = ctx.broadcast(f"continued-{fingerprint(origin)}")
            self._key = None

    def _resume_or_start_afresh(self, ctx: Context, keys: list[str]) -> None:
        """Take the last subfolder whose model the present code reproduces, or else a new one."""
        first = self.folder_
        numbered = list(first.parent.glob(f"{first.name}_*"))
        # By length first, so that _10 counts as later than _9.
        numbered.sort(key=lambda folder: (len(folder.name), folder.name), reverse=True)
        of_other_fits = []
        for folder in ctx.broadcast([*numbered, first]):
            self.folder_ = folder
            found = self._try_to_resume(ctx)
            if found is _Found.THIS_FIT:
                return
            if found is _Found.OTHER_FIT:
                of_other_fits.append(folder)

        free = next(folder for folder in _numbered_folders(first) if folder not in of_other_fits)
        self.folder_ = ctx.broadcast(free)
        if not ctx.is_main:
            return
        if of_other_fits:
            warn(
                f"Not resuming: the model in {of_other_fits[0]} no longer computes what it did "
                "when it was saved. Undo the edit of your code; or, if the module has state that "
                "is not saved, give it get_extra_state. This fit starts afresh, in "
                f"{self.folder_.name}."
            )
            return
        similar = _folder_with_same_settings(first.parent, keys)
        if similar is not None and similar != first:
            warn(
                f"Not resuming: {similar} has a fit of the same data and parameters, but with "
                "other code or begun from another module instance. Undo the edit, or call "
                "torch.manual_seed before building the instance. This fit starts afresh."
            )

    def _try_to_resume(self, ctx: Context) -> _Found:
        """Load the newest epoch within `max_epochs` from `folder_`, if the folder is this fit's."""
        max_epochs = ctx.params["max_epochs"]
        resumable: list[Path] = []  # newest first
        others = []  # these only show whose folder it is
        for epoch, path in _epoch_files(self.folder_):
            if max_epochs == "auto" or epoch <= max_epochs:
                resumable.insert(0, path)
            else:
                others.append(path)
        if (self.folder_ / BEST).exists():
            others.append(self.folder_ / BEST)
        resumable, others = ctx.broadcast((resumable, others))

        for path in resumable + others:
            try:
                content = file.read(path)
                if not ctx.broadcast(_reproduces_probe(ctx, path, content)):
                    return _Found.OTHER_FIT
                if path in resumable:
                    self._attributes = content.get("callback_attributes")
                    ctx.load(path)
                    self.resumed_from_ = path
                return _Found.THIS_FIT
            except FileNotFoundError:  # a parallel run with another max_epochs has removed it
                if ctx.n_workers > 1:  # the others may have read it, and would wait for this one
                    raise
            except ValueError as error:
                hint = "Delete that file to do without it."
                raise ValueError(f"Cannot resume: {error} {hint}") from error
        return _Found.NOTHING

    def _restore_callback_attributes(self, ctx: Context) -> None:
        """Undo what the other callbacks' `on_train_begin` has reset.

        In a fit that was never interrupted, that hook would not have run a second time.
        """
        stored = {} if self._attributes is None else self._attributes
        self._attributes = None
        for name, callback in ctx.callbacks.items():
            not_restored = counters.restore(callback, stored.get(name), ctx.device)
            if not_restored and callback.run_stage != "report":
                refuse(
                    ctx.params,
                    "unsaved_state",
                    f"Cannot resume: the callback {name} made {', '.join(not_restored)} in the "
                    "course of the fit, and a file makes no objects. Make them in __init__ or "
                    "on_train_begin, or give it state_dict and load_state_dict.",
                )

    # The best score

    def _update_best_score(self, ctx: Context, monitor: Monitor, value: float | None) -> bool:
        """Take `value` as `best_score_` if it is better, and tell whether it was."""
        if ctx.is_main and not self._is_best:  # else the file has yet to get the best score
            self._read_best_score()
        is_better = value is not None and monitor.improves(value, self.best_score_)
        best_score = value if is_better else self.best_score_
        is_better, self.best_score_ = ctx.broadcast((is_better, best_score))
        return is_better

    def _read_best_score(self) -> None:
        """Take the score to beat from the file, which a longer or parallel run may have written."""
        path = self.folder_ / BEST
        if not self._watched or path in self._outdated:
            return
        stamp = _file_stamp(path)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        self.best_score_ = None
        with contextlib.suppress(OSError, ValueError):  # any score beats a damaged file
            state = _writers_state(file.read(path))
            if state.get("watched") == self._watched:
                self.best_score_ = state["best_score"]

    # Writing and removing files

    def _prepare_folder(self, ctx: Context) -> None:
        self.folder_.mkdir(parents=True, exist_ok=True)
        for pattern in (BEST, "epoch-[0-9]*.pt"):
            atomic.remove_leftovers(self.folder_, pattern)
        if not ctx.history and not self.resume:
            self._outdated = {path for _, path in _epoch_files(self.folder_)}
            self._outdated.add(self.folder_ / BEST)

    def _save_best_within_epoch(self, ctx: Context, scores: dict[str, float]) -> None:
        """Save with this validation's scores in the last row, which the fit's history lacks."""
        row = ctx.history[-1]
        ctx.history[-1] = dict(row)
        try:
            for name, value in scores.items():
                ctx.history.record(name, value)
            self._save(ctx, [BEST])
        finally:
            ctx.history[-1] = row

    def _save(self, ctx: Context, names: list[str]) -> None:
        self._probe = ctx.probe()  # it reaches the file through `state_dict`
        try:
            for name in names:
                path = self.folder_ / name
                _save_with_retries(ctx, path)
                self._outdated.discard(path)
                if name == BEST:
                    self._stamp = _file_stamp(path)
        finally:
            self._probe = None

    def _remove_old_files(self, ctx: Context) -> None:
        if not ctx.is_main:
            return
        surplus = set(self._outdated)
        if self.keep is not None:
            # Later epochs belong to a run with a higher max_epochs.
            so_far = [path for epoch, path in _epoch_files(self.folder_) if epoch <= ctx.epoch]
            surplus.update(so_far[: -self.keep])
        for path in surplus:
            with contextlib.suppress(OSError):  # a locked file is tried again after the next epoch
                path.unlink(missing_ok=True)
                self._outdated.discard(path)


def _numbered_folders(first: Path) -> Iterator[Path]:
    """Yield, without end, the subfolders for fits that have one key."""
    yield first
    for number in itertools.count(2):
        yield Path(f"{first}_{number}")


def _folder_for_new_run(ctx: Context, first: Path) -> Path:
    """Take a new subfolder, or one of a run whose models this run will compute again."""
    is_repeatable = ctx.params["random_state"] is not None
    for folder in _numbered_folders(first):
        was_created = _create_folder(folder) if ctx.is_main else False
        if ctx.broadcast(was_created):
            break
        if is_repeatable and _may_overwrite(ctx, folder):
            break
    return folder


def _create_folder(folder: Path) -> bool:
    """Make a folder, unless it is there. Of runs that start together, only one succeeds."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _may_overwrite(ctx: Context, folder: Path) -> bool:
    """Tell whether the present code would compute again whatever model a subfolder has."""
    files = _epoch_files(folder)
    if not files or ctx.n_workers > 1:  # the other workers need not see the folder
        return True
    _, newest = files[-1]
    try:
        return _reproduces_probe(ctx, newest, file.read(newest))
    except (FileNotFoundError, ValueError):  # removed by a parallel run, or damaged
        return True


def _folder_with_same_settings(root: Path, keys: list[str]) -> Path | None:
    """Find checkpoints of the same data and parameters, which a key hashes before its dash."""
    for key in keys:
        settings_hash = key.partition("-")[0]
        checkpoint = next(root.glob(f"{settings_hash}-*/epoch-*.pt"), None)
        if checkpoint is not None:
            return checkpoint.parent
    return None


def _epoch_files(folder: Path) -> list[tuple[int, Path]]:
    """List a subfolder's checkpoints with their epochs, the oldest first."""
    files = []
    for path in folder.glob("epoch-*"):
        match = _EPOCH_FILE.fullmatch(path.name)
        if match is not None:
            files.append((int(match[1]), path))
    return sorted(files)


def _reproduces_probe(ctx: Context, path: Path, content: State) -> bool:
    return is_reproduced(ctx, path, _writers_state(content).get("probe"))


def _writers_state(content: State) -> State:
    """Return the state of the `Checkpoint` that wrote a file, whatever its name was."""
    of_checkpoints = [
        state
        for state in content.get("callbacks", {}).values()
        if isinstance(state, dict) and "key" in state and "watched" in state
    ]
    for state in of_checkpoints:
        if state.get("probe"):  # of a fit's several Checkpoints, only the writer has one
            return state
    return of_checkpoints[0] if of_checkpoints else {}


def _save_with_retries(ctx: Context, path: Path) -> None:
    """Save, and wait a little for a reader: Windows does not replace a file that is open."""
    pauses = list(_RETRY_PAUSES)
    while True:
        try:
            ctx.save(path)
            return
        except PermissionError as error:
            if not path.exists():
                raise
            if not pauses:
                raise PermissionError(
                    f"{path} is locked or read-only, and cannot take the newer model: {error} "
                    "Release it, and run the fit again with resume=True."
                ) from error
            time.sleep(pauses.pop(0))


def _file_stamp(path: Path) -> tuple[int, int] | None:
    """Return what changes when a file is replaced, or `None` if there is no file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
