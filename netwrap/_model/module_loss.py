"""`criterion="module"`: the module gets the targets, and returns its loss.

To combine batches, netwrap must know how that loss combines its rows: as a sum, or as a mean over
rows, labels or tokens. It finds out on one batch, in two steps: it watches what torch's losses get,
and it compares a few rows run together with the same rows run one by one.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.graphs import is_graph
from netwrap._data.sequences import IGNORED
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.modes import DropoutSwitch, EvalMode, ModeLock, TorchArgs, TorchKwargs
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._tasks.loss import Loss, main_output
from netwrap._utils.accumulators import per_weight
from netwrap._utils.nested import PerRow, leaves, map_leaves, map_tensors
from netwrap._utils.params import keywords
from netwrap._utils.types import Nested

_TARGET_NAMES = ("labels", "targets", "target", "label", "y")  # of an argument of `forward`
_SKIPS = (0, 1)  # labels at a row's start that nothing predicts: a causal model skips the first
_PADDING = 0  # a loss that is written by hand often ignores this label
_SEARCHED_ROWS = 16  # enough to find three of unequal length
_ROUNDING = 2e-6  # of a loss in float32, relative to its size
_DECISIVE = 5  # times the rounding: a count that misses the loss by this much is wrong
_WATCHED_SUM_TOLERANCE = 1e-3  # the loss and its summed terms come from one run, so only rounding
_SUM_TOLERANCE = 0.2  # a loss may be noisy, as a VAE's is; a mean would miss by half or more

_Losses = dict[str, float]  # the loss, and the module's other scalars


class ModuleLoss(Loss):
    """Calls `module` with a batch's targets, and weighs batches as its loss weighs their rows."""

    def __init__(self, module: nn.Module, predicts: bool = False) -> None:
        super().__init__("module")
        self.module = module
        self.predicts = predicts  # whether it also runs without targets, as a classifier's must
        self.names, self.takes_more = keywords(module.forward)
        self.is_known = False  # whether `learn` has seen a batch
        self.ignored = IGNORED  # the label that the module skips
        self.count: Count | None = Count()  # what the loss averages over; `None` for rows
        self.summed: set[str] = set()  # the module's scalars that are sums over the rows
        self.prompt_length = 0  # outputs before that of the first label

    @property
    def skipped(self) -> int:
        """The labels at each row's start that nothing predicts: 1 for a causal model."""
        return self.count.skipped if self.count else 0

    def learn(self, batch: Batch) -> None:
        """Try on a batch which labels the module's loss counts, and whether it sums."""
        labels = _labels_of(batch)
        if labels is not None and not self.predicts and not (labels >= 0).any():
            return  # no label is known to be a valid one, so a later batch must tell
        self.is_known = True
        self.count = None
        candidates = itertools.chain(self.module.parameters(), leaves(batch))
        device = next(filter(torch.is_tensor, candidates)).device
        with (
            ignoring_errors(),  # what was found before a fault stands
            EvalMode([self.module], ModeLock()),
            preserved_state([self.module], device),
            torch.no_grad(),
            DropoutSwitch(on=False),
            _WatchLosses() as watch,
        ):
            self._learn_from_calls(_without_ignored(batch), watch)
            self.summed, self.count = _compare_rows(self._losses, batch, self.count)
        self.sums = "loss" in self.summed

    def _learn_from_calls(self, batch: Batch, watch: "_WatchLosses") -> None:
        """Read what torch's losses get. This also serves a batch that cannot be cut into rows."""
        loss = self._losses(batch).get("loss")
        can_tell = batch.n_rows > 1  # for one row, a sum is a mean
        watched = sum(watch.sums)
        if loss and can_tell and math.isclose(loss, watched, rel_tol=_WATCHED_SUM_TOLERANCE):
            self.summed = {"loss"}

        labels = _labels_of(batch)
        if labels is None:
            return
        for cross_entropy in watch.cross_entropies:
            count = cross_entropy.count(labels)
            # The last call that got the labels decides; if none did, the last of all.
            if count is not None or self.count is None:
                self.ignored = cross_entropy.ignored
                self.count = count
                self.prompt_length = cross_entropy.prompt_length(labels)

    def _losses(self, batch: Batch) -> _Losses:
        batch = map_tensors(torch.clone, batch)  # the module may work in place
        output = with_gradients_if_needed(call, self._with_targets(batch), batch.X)
        return {name: float(value) for name, value in _losses_in(output).items()}

    def output(self, batch: Batch) -> Nested:
        """Run the module on a batch with its targets."""
        if not self.is_known:
            self.learn(batch)
        output = call(self._with_targets(batch), batch.X)
        if type(output) is list and type(batch.y) is PerRow:
            return PerRow(output)
        return output

    def of(self, output: Nested, batch: Batch) -> dict[str, Nested]:
        """Return the loss in the module's `output`, and its parts if it has several."""
        if batch.weight is not None:
            raise ValueError(
                "With criterion='module' the module averages its own loss, so sample and class "
                "weights cannot apply. Set a criterion, or draw by weight with loader__sampler."
            )
        entries = _losses_in(output)
        if not entries and not self.module.training:  # a detector gives its losses in training only
            with self._as_in_training():
                entries = _losses_in(self.output(batch))
        if not entries:
            raise _no_loss_error(output, batch)

        count = self._count(batch)
        if count is not None:  # a mean over no labels is NaN, though its gradients are 0
            entries = {name: value.where(count > 0, 0) for name, value in entries.items()}
        for name in entries:
            if name in self.summed and name != "loss":  # the history takes these for means
                entries[name] = per_weight(entries[name], self.total_weight(batch))

        # Scorers need the output without the loss in front, or one that is more than the loss.
        if type(output) is tuple and len(output) > 1 and _is_scalar(output[0]):
            return {**entries, "y_pred": output[1:]}
        if self.predicts and _is_scalar(output) and not self.module.training:
            return {**entries, "y_pred": call(self.module, batch.X)}
        return entries

    def aligned(self, output: Nested, y: Nested) -> tuple[Nested, Nested]:
        """Pair a causal model's logits with the labels that they predict."""
        is_shifted = self.skipped > 0 or self.prompt_length > 0
        if not is_shifted or not isinstance(y, torch.Tensor):
            return output, y
        y = y[:, self.skipped :]
        start = self.prompt_length
        return main_output(output)[:, start : start + y.shape[1]], y

    def total_weight(self, batch: Batch, plain_labels: bool = False) -> float | torch.Tensor:
        count = self._count(batch) if batch.n_rows else None
        return batch.n_rows if count is None else count

    def _with_targets(self, batch: Batch) -> Callable[..., Nested]:
        """Return the module with the batch's targets bound to the argument that takes them."""
        y = batch.y
        if y is None or (len(self.names) == 1 and is_graph(batch.X)):  # X holds the targets
            return self.module
        labels = _labels_of(batch)
        if labels is not None:
            y = labels if self.ignored == IGNORED else labels.where(labels != IGNORED, self.ignored)

        if isinstance(y, Mapping) and set(y) <= set(self.names):
            return functools.partial(self.module, **y)
        for name in _TARGET_NAMES:
            if name in self.names[1:]:  # the first argument is the input, whatever its name
                return functools.partial(self.module, **{name: y})
        if self.takes_more:
            return functools.partial(self.module, labels=y)
        raise ValueError(
            "With criterion='module' the module gets the targets, but its forward takes only "
            f"{self.names}. Give it the argument `labels=None` or `targets=None`."
        )

    def _count(self, batch: Batch) -> torch.Tensor | None:
        return self.count.of(batch) if self.count else None

    @contextlib.contextmanager
    def _as_in_training(self) -> Iterator[None]:
        """Switch the parts that hold others, so that norms and dropout of any kind stay as is."""
        holders = [x for x in self.module.modules() if x is self.module or any(x.children())]
        # torch's attention has layers inside, and applies its dropout itself.
        layers = [x for x in holders if not type(x).__module__.startswith("torch.nn.")]
        with preserved_state([self.module], next(self.module.parameters()).device):
            try:
                for layer in layers:
                    layer.training = True
                yield
            finally:
                for layer in layers:
                    layer.training = False


# Reading a batch and an output


def _losses_in(output: Nested) -> dict[str, torch.Tensor]:
    """Find the loss in what a module returned; a dict of scalars alone is summed."""
    if not isinstance(output, Mapping):
        candidates: Sequence[Nested] = (
            output if type(output) is tuple else [getattr(output, "loss", output)]
        )
        for candidate in candidates:
            if _is_scalar(candidate):
                return {"loss": candidate}
        return {}

    if "loss" in output:
        if not _is_scalar(output["loss"]):
            return {}
        return {key: value for key, value in output.items() if _is_scalar(value)}

    if not output or not all(map(_is_scalar, output.values())):
        return {}
    losses = {"loss": torch.stack(list(output.values())).sum()}
    for key, value in output.items():
        stem = key.removeprefix("loss_").removesuffix("_loss")
        losses[f"{stem}_loss"] = value  # by this ending, the history knows that lower is better
    return losses


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim


def _no_loss_error(output: object, batch: Batch) -> ValueError:
    message = (
        "With criterion='module' the module must return its loss: a scalar, a dict of "
        f"them, or an output with `loss`. It returned a {type(output).__name__} without one"
    )
    if batch.y is None:
        message += "; pass y, which for a language model is X, with -100 for padding"
    return ValueError(f"{message}.")


def _labels_of(batch: Batch) -> torch.Tensor | None:
    """Return a batch's class numbers, if it has those."""
    y = batch.y
    if y is None and isinstance(batch.X, Mapping):
        y = batch.X.get("labels")
    if not isinstance(y, torch.Tensor) or y.is_floating_point() or y.dtype == torch.bool:
        return None
    return y.long()


def _mask_of(batch: Batch) -> torch.Tensor | None:
    mask = batch.X.get("attention_mask") if isinstance(batch.X, Mapping) else None
    return mask if isinstance(mask, torch.Tensor) else None


@dataclass(frozen=True, eq=False)
class Count:
    """What a loss averages over: a batch's labels, or the tokens of its attention mask."""

    skipped: int = 0  # positions at each row's start, as a causal model does not predict the first
    ignored: int = IGNORED
    class_weight: torch.Tensor | None = None
    by_mask: bool = False

    def of(self, batch: Batch) -> torch.Tensor | None:
        """Return the divisor of a batch's loss; `None` if the batch lacks what is counted."""
        values = _mask_of(batch) if self.by_mask else _labels_of(batch)
        if values is None:
            return None
        if self.skipped:
            if values.ndim != 2:
                return None
            values = values[:, self.skipped :]
        if self.by_mask:
            return values.count_nonzero()

        is_counted = (values != self.ignored) & (values != IGNORED)
        if self.class_weight is None:
            return is_counted.sum()
        classes = values * is_counted  # an ignored label becomes 0, which is a valid index
        return (self.class_weight.to(values.device)[classes] * is_counted).sum()


# Watching what torch's losses get


def _without_ignored(batch: Batch) -> Batch:
    """Put one of the batch's valid labels in place of the negative ones, so that all can count.

    Those could hide a skipped first label, and the module may ignore another number than -100.
    """
    labels = _labels_of(batch)
    if labels is None or not (labels < 0).any():
        return batch
    valid = labels[labels >= 0]
    filler = valid[0] if len(valid) else 0  # 0 is a classifier's first class
    filled = labels.where(labels >= 0, filler)
    if batch.y is not None:
        return replace(batch, y=filled)
    return replace(batch, X={**batch.X, "labels": filled.to(batch.X["labels"].dtype)})


@dataclass(frozen=True)
class _CrossEntropy:
    """One call of a cross-entropy."""

    target: torch.Tensor
    ignored: int
    class_weight: torch.Tensor | None  # if it is in the divisor

    def count(self, labels: torch.Tensor) -> Count | None:
        """Tell which of these `labels` were its targets. All of them must be able to count."""
        targets = self.target[self.target != self.ignored]
        skips = _SKIPS if labels.ndim == 2 else (0,)
        for skipped in skips:
            counted = labels[:, skipped:] if skipped else labels
            counted = counted[counted != self.ignored]
            if len(counted) == len(targets):
                # The class weights fit the labels only if the module has not mapped these.
                are_same = counted.sort().values.equal(targets.sort().values)
                return Count(skipped, self.ignored, self.class_weight if are_same else None)
        return None

    def prompt_length(self, labels: torch.Tensor) -> int:
        """Count the outputs before that of the first label, as prompt tuning adds them."""
        if labels.ndim != 2 or self.target.numel() % len(labels) != 0:
            return 0
        targets = self.target.reshape(len(labels), -1)
        width = labels.shape[1]
        for start in range(targets.shape[1] - width + 1):
            if targets[:, start : start + width].equal(labels):
                return start
        return 0


class _WatchLosses(TorchFunctionMode):
    """Notes the cross-entropies inside it, and the results of the losses that sum."""

    def __init__(self) -> None:
        super().__init__()
        self.cross_entropies: list[_CrossEntropy] = []
        self.sums: list[float] = []

    def __torch_function__(
        self,
        func: Callable[..., Nested],
        types: object,
        args: TorchArgs = (),
        kwargs: TorchKwargs | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self._note(args[0], args[1], kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("reduction") == "sum":
            self.sums.append(float(result))
        return result

    def _note(self, scores: torch.Tensor, target: torch.Tensor, options: TorchKwargs) -> None:
        ignored = options["ignore_index"]
        n_classes = scores.shape[1] if scores.ndim > 1 else len(scores)
        # Labels may point at other rows of their batch. A bad index would end all use of a GPU.
        is_out_of_range = (target < 0) | (target >= n_classes)
        if (is_out_of_range & (target != ignored)).any():
            raise IndexError("A target is no class.")
        weight = options["weight"] if options["reduction"] == "mean" else None
        self.cross_entropies.append(_CrossEntropy(target, ignored, weight))


# Comparing rows run together with rows run one by one


def _compare_rows(
    losses_of: Callable[[Batch], _Losses], batch: Batch, expected: Count | None
) -> tuple[set[str], Count | None]:
    """Name the losses that sum, and find the count. `None` stands for a mean over the rows."""
    rows = _unlike_rows(batch, expected)
    singles = [_take_rows(batch, [row]) for row in rows]
    together = losses_of(_take_rows(batch, rows))
    if not together:  # a detector has none in eval mode
        return set(), expected
    alone = [losses_of(single) for single in singles]

    summed = {name for name in together if _is_sum(together[name], [x[name] for x in alone])}
    if summed:  # one row may also dominate a mean, but it does not double that by coming twice
        once = alone[0]
        twice = losses_of(_take_rows(batch, [rows[0], rows[0]]))
        summed = {name for name in summed if _is_sum(twice[name], [once[name], once[name]])}
    if "loss" in summed:
        return summed, expected
    row_losses = [losses["loss"] for losses in alone]
    return summed, _fitting_count(singles, row_losses, together["loss"], expected)


def _fitting_count(
    singles: list[Batch], row_losses: list[float], joint_loss: float, expected: Count | None
) -> Count | None:
    """Find the count by which the mean of `row_losses` is the `joint_loss` of the same rows.

    The `expected` one stands unless it clearly fails where another one fits.
    """

    def error(count: Count | None) -> float:
        weights = [_weight_of(single, count) for single in singles]
        if not sum(weights):
            return math.inf
        pairs = zip(weights, row_losses, strict=True)
        total = sum(weight * loss for weight, loss in pairs if weight)  # the others' loss is NaN
        return abs(total / sum(weights) - joint_loss)

    rounding = _ROUNDING * abs(joint_loss)
    if error(expected) > _DECISIVE * rounding:
        best = min(_usual_counts(expected.ignored if expected else IGNORED), key=error)
        if error(best) <= rounding:
            return best
    return expected


def _usual_counts(ignored: int) -> list[Count | None]:
    """List what losses commonly average over. Of those that fit equally, the first is taken."""
    counts: list[Count | None] = [None]
    for skipped in _SKIPS:
        counts += [Count(skipped, ignored), Count(skipped, by_mask=True)]
    return counts + [Count(skipped, ignored=_PADDING) for skipped in _SKIPS]


def _weight_of(single: Batch, count: Count | None) -> float:
    """Return how much one row weighs in a mean over `count`."""
    if count is None:
        return 1.0
    weight = count.of(single)
    return 0.0 if weight is None else float(weight)


def _unlike_rows(batch: Batch, expected: Count | None) -> list[int]:
    """Pick the shortest row, a middle one and the longest, among those with a label that counts."""
    counts = (
        Count() if expected is None else expected,
        Count(ignored=_PADDING),
        Count(by_mask=True),
    )
    lengths = {}  # of each row, by each of the counts that apply
    for row in range(min(batch.n_rows, _SEARCHED_ROWS)):
        single = _take_rows(batch, [row])
        sizes = [count.of(single) for count in counts]
        lengths[row] = [float(size) for size in sizes if size is not None]
    # A mean over no labels is NaN, which tells nothing.
    rows = [row for row in lengths if all(lengths[row])]
    if not rows:
        rows = list(lengths)
    rows.sort(key=lambda row: sum(lengths[row]))
    return [rows[0], rows[len(rows) // 2], rows[-1]]


def _take_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """Copy some rows of a batch. It is an error if they are not on the first axis of every part."""

    def take(part: object) -> object:
        if part is None or isinstance(part, int | float):
            return part
        if not isinstance(part, torch.Tensor | PerRow) or len(part) != batch.n_rows:
            raise ValueError("The batch cannot be cut into rows.")
        if isinstance(part, torch.Tensor):
            return part[list(rows)]
        return PerRow(part[row] for row in rows)

    X, y = map_leaves(take, (batch.X, batch.y), is_leaf=lambda node: isinstance(node, PerRow))
    return Batch(X, y, None, len(rows))


def _is_sum(whole: float, parts: list[float]) -> bool:
    return whole != 0 and math.isclose(whole, sum(parts), rel_tol=_SUM_TOLERANCE)
