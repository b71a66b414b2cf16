"""Saving a fit as it runs, and picking it up again."""

import os
import re
from pathlib import Path
from typing import Any

from torch import nn

from netwrap._storage.file import TEMPORARY_SUFFIX
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import warn
from netwrap.callbacks._checks import check_count
from netwrap.callbacks._fingerprint import fingerprint
from netwrap.callbacks._monitor import Monitor, comes_from_validation

BEST = "best.pt"
_EPOCH = re.compile(r"epoch-(\d{6,})\.pt")
_LEFTOVER = re.compile(rf"\.(best|epoch-\d+)\.pt\.\w+{re.escape(TEMPORARY_SUFFIX)}")
# These change how long, where and how visibly a fit runs, but not which fit it is.
_NOT_IN_KEY = (
    *("max_epochs", "device", "verbose", "compile", "distributed", "warm_start"),
    *("loader__pin_memory", "loader__prefetch_factor", "loader__timeout"),
)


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
        finished or stopped trains no more. With ``False``, a fit that is run again replaces its
        earlier checkpoints.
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
        check_count("Checkpoint", "keep", self.keep, none_ok=True)
        self.resumed_from_ = None
        if self._branch is None:
            key = ctx.broadcast(_fit_key(ctx) if ctx.is_main else "")
            if ctx.history and key != self._key:
                # No fresh fit leads to these weights, so none may find them and resume.
                origin = (key, ctx.history, _weights(ctx))
                self._branch = ctx.broadcast(f"continued-{fingerprint(origin)}")
                self.best_score_ = None
            self._key = None if self._branch else key
        self.folder_ = Path(self.dirname).expanduser().absolute() / str(self._branch or self._key)
        if self.resume and not ctx.history and not ctx.is_partial:
            self._resume(ctx)

    def _resume(self, ctx: Context) -> None:
        limit = ctx.params["max_epochs"]
        usable = [path for n, path in self._epochs() if limit == "auto" or n <= limit]
        key = self._key
        for path in reversed(ctx.broadcast(usable)):
            try:
                ctx.load(path)
            except FileNotFoundError:  # a parallel run with another max_epochs has pruned it
                if ctx.n_workers > 1:
                    raise
            except ValueError as error:
                hint = "Delete that file to do without it."
                raise ValueError(f"Cannot resume: {error} {hint}") from error
            else:
                self.resumed_from_, self._key = path, key
                return
        twins = self.folder_.parent.glob(f"{self.folder_.name.partition('-')[0]}-*")
        if ctx.is_main and not self.folder_.exists() and any(twins):
            warn(
                f"Not resuming: {self.dirname} has this fit, but begun from another module "
                "instance. Call torch.manual_seed before building it, or pass its class."
            )

    def on_train_begin(self, ctx: Context) -> None:
        self._monitor = watched = None
        if self.monitor is not None:
            self._monitor = Monitor(ctx, "Checkpoint", self.monitor, self.mode)
            watched = [self.monitor, self._monitor.mode]
        if watched != self._watched or not (self.folder_ / BEST).exists():
            self._watched, self.best_score_ = watched, None
        others = (each for each in ctx.callbacks.values() if each is not self)
        if any(isinstance(each, Checkpoint) and each.folder_ == self.folder_ for each in others):
            raise ValueError("Two Checkpoint callbacks of one fit need a dirname each.")
        if ctx.epoch > ctx.last_epoch:
            warn(
                f"The resumed fit has {ctx.epoch} epochs, more than the "
                f"{ctx.last_epoch} of max_epochs='auto'. Give max_epochs as a number."
            )
        self._is_best = False
        self._outdated: set[Path] = set()
        if ctx.is_main:
            self.folder_.mkdir(parents=True, exist_ok=True)
            # Removed only once this run has a checkpoint of its own.
            self._outdated = {p for p in self.folder_.iterdir() if _LEFTOVER.fullmatch(p.name)}
            if not ctx.history and not self.resume:
                self._outdated |= {self.folder_ / BEST, *(path for _, path in self._epochs())}

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self._monitor is None or not self._improves(self._monitor.after_validation(ctx, scores)):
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
        if self._monitor and (self._improves(self._monitor.after_epoch(ctx)) or self._is_best):
            self._save(ctx, BEST)
        self._is_best = False
        self._save(ctx, f"epoch-{ctx.epoch:06d}.pt")
        self._tidy(ctx)

    def on_train_end(self, ctx: Context) -> None:
        self._monitor = None
        if self.resumed_from_ is not None and not ctx.interrupted:
            self._tidy(ctx)  # the kill may have come just after the last write

    def state_dict(self) -> dict[str, Any]:
        return {"key": self._key, "watched": self._watched, "best_score": self.best_score_}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._key, self._watched = state["key"], state["watched"]
        self.best_score_ = state["best_score"]

    def _improves(self, value: float | None) -> bool:
        assert self._monitor is not None
        improves = value is not None and self._monitor.improves(value, self.best_score_)
        if improves:
            self.best_score_ = value
        return improves

    def _save(self, ctx: Context, name: str) -> None:
        ctx.save(self.folder_ / name)
        self._outdated.discard(self.folder_ / name)

    def _tidy(self, ctx: Context) -> None:
        if not ctx.is_main:
            return
        surplus, self._outdated = self._outdated, set()
        if self.keep is not None:  # later epochs belong to a run with a higher max_epochs
            surplus |= {*[path for n, path in self._epochs() if n <= ctx.epoch][: -self.keep]}
        for path in surplus:
            path.unlink(missing_ok=True)

    def _epochs(self) -> list[tuple[int, Path]]:
        matches = ((_EPOCH.fullmatch(path.name), path) for path in self.folder_.glob("epoch-*"))
        return sorted((int(match[1]), path) for match, path in matches if match)


def _fit_key(ctx: Context) -> str:
    """Hash all that decides what a fit learns, but for a length that nothing depends on."""
    params = {name: value for name, value in ctx.params.items() if name not in _NOT_IN_KEY}
    given = params.pop("callbacks") or ()
    given = [given] if isinstance(given, Callback) else given
    callbacks = []
    for name, entry in zip(ctx.callbacks, given, strict=True):
        callback = entry[1] if isinstance(entry, tuple) else entry
        if callback.run_stage == "report":  # where a fit is logged or saved does not change it
            params = {k: v for k, v in params.items() if not k.startswith(f"callbacks__{name}__")}
        else:
            callbacks.append((name, callback))
    if params["random_state"] is not None:
        params["random_state"] = ctx.seed  # a RandomState moves on as it is used
    if ctx.is_continued and not ctx.history:  # the user may have set them after `initialize`
        params["first weights"] = _weights(ctx)
    if any(callback.depends_on_max_epochs for callback in ctx.callbacks.values()):
        params["max_epochs"] = ctx.params["max_epochs"]
    # Instances are hashed apart, to notice a fit that differs in nothing but their first weights.
    instances = {name: part for name, part in params.items() if isinstance(part, nn.Module)}
    params |= {name: repr(part) for name, part in instances.items()}
    call = {**ctx.arguments, "partial": ctx.is_partial, "trains": True}
    key = fingerprint((ctx.estimator_type, sorted(params.items()), callbacks, call))
    return f"{key}-{fingerprint(instances)[:12]}" if instances else key


def _weights(ctx: Context) -> list[Any]:
    return [list(module.state_dict().items()) for module in ctx.modules.values()]
