"""One or many numeric targets."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from netwrap._data.arguments import refuse_unscalable
from netwrap._data.batch import Batch
from netwrap._data.columns import as_column, check_finite, to_numpy
from netwrap._tasks.general import Task, Trials, moments, without_nan
from netwrap._tasks.likelihood import NegativeLogLikelihood, as_means, std_of
from netwrap._tasks.loss import Loss, in_shape_of, long_axes, main_output
from netwrap._tasks.outputs import Traits, for_criterion, paired, traits_of, with_row_axis
from netwrap._utils.entries import entry
from netwrap._utils.types import Nested, Params, State, UserData

# A new scale undoes what the net has learned. So a continued fit takes one only while little has
# been learned, or if most of its targets lie so far off that what was learned is of no use.
_FEW_ROWS = 100
_FEW_STEPS = 100
_GROWTH = 2  # of the spread, within those rows
_FAR = 30  # standard deviations
_MOST_ROWS = 0.5  # as a share
_FEWEST_FAR = 10  # rows, which are no outliers
_SPREADS_ABOVE_FLOOR = 3  # where the mean target lies, for a module that is never negative


class Regression(Task):
    """Targets as floats, standardized if `scaled`."""

    kind = "regression"
    form = "regression"

    shares_scale = False  # whether all targets of a row have one mean and one scale
    stays_positive = False  # whether standardized targets do, as the output has a floor at 0
    keeps_threshold = False  # whether a Huber loss has its threshold in the units of `y`
    awaits_scale = False  # whether the targets have been too alike to tell if they need one
    seen: tuple[int, np.ndarray, np.ndarray] | None = None  # count, mean and variance of targets

    def __init__(self, scaled: bool) -> None:
        super().__init__()
        self.scaled = scaled
        self.log_rates = False  # whether the output is the logarithm of the prediction
        self.row_shape: tuple[int, ...] = ()
        self.mean = np.zeros(())
        self.scale = np.ones(())
        self.constant = np.zeros((), bool)  # by target: whether all training rows had one value
        self.output_shape: tuple[int, ...] | None = None  # of a row, if it had the target's axes

    def to_state(self) -> State:
        return {
            **self._common_state(),
            "row_shape": self.row_shape,
            "output_shape": self.output_shape,
            "reshaped": self.reshaped,
            "scaled": self.scaled,
            "mean": self.mean,
            "scale": self.scale,
            "constant": self.constant,
            "seen": self.seen,
            "shares_scale": self.shares_scale,
            "stays_positive": self.stays_positive,
            "keeps_threshold": self.keeps_threshold,
            "awaits_scale": self.awaits_scale,
            "log_rates": self.log_rates,
        }

    def from_state(self, state: State) -> None:
        self._from_common_state(state)
        self.row_shape = entry(state, "row_shape", tuple | None)
        self.output_shape = entry(state, "output_shape", tuple | None)
        self.reshaped = state["reshaped"]
        self.scaled = entry(state, "scaled", bool)
        self.mean = entry(state, "mean", np.ndarray | float)
        self.scale = entry(state, "scale", np.ndarray | float)
        self.constant = entry(state, "constant", np.ndarray | bool)
        self.seen = entry(state, "seen", tuple | None)
        self.shares_scale = entry(state, "shares_scale", bool)
        self.stays_positive = entry(state, "stays_positive", bool)
        self.keeps_threshold = entry(state, "keeps_threshold", bool)
        self.awaits_scale = entry(state, "awaits_scale", bool)
        self.log_rates = entry(state, "log_rates", bool)

    @property
    def needs_all_targets(self) -> bool:
        return self.scaled

    # Targets

    def read(self, y: UserData) -> Nested:
        values = to_numpy(as_column(self.in_fitted_order(y), "y"))
        if values.dtype.names:
            raise ValueError("y has named fields. For a loss that takes them, use NeuralNet.")
        return values if values.dtype.kind == "f" else values.astype(np.float64)

    def learn(self, y: Nested, weight: np.ndarray | None) -> None:
        if y is None:
            return
        self.row_shape = y.shape[1:]
        self.out_features = math.prod(self.row_shape)
        if self.scaled:
            mean, variance = self._moments(y, weight)
            self.seen = (len(y), mean, variance)
            self.mean, self.scale, self.constant = self._standardization(mean, variance)

    @property
    def has_seen_few(self) -> bool:
        """Whether the fits so far have had too few rows to know the targets' spread."""
        return self.seen is not None and self.seen[0] < _FEW_ROWS

    @property
    def has_open_scale(self) -> bool:
        """Whether the scale rests on so few rows, or so alike ones, that it may well change."""
        return self.scaled and (self.has_seen_few or bool(np.any(self.constant)))

    def see(self, y: np.ndarray, weight: np.ndarray | None) -> None:
        """Add targets to those `seen`."""
        new_mean, new_variance = self._moments(y, weight)
        if self.seen is None:
            self.seen = (0, new_mean, new_variance)
        count, mean, variance = self.seen
        share = len(y) / (count + len(y))
        shift = new_mean - mean
        variance = (1 - share) * (variance + share * np.square(shift)) + share * new_variance
        self.seen = (count + len(y), np.asarray(mean + share * shift), np.asarray(variance))

    def learn_more(self, y: np.ndarray, weight: np.ndarray | None, steps: int) -> bool:
        """See a continued fit's targets, after `steps` steps. Tell if the scale has changed."""
        if not self.shares_scale:
            y = self._in_fitted_shape(y)
        is_young = self.has_seen_few and steps < _FEW_STEPS
        self.see(y, weight)
        assert self.seen is not None
        _, seen_mean, seen_variance = self.seen
        mean, scale, constant = self._standardization(seen_mean, seen_variance)

        # By target: whether its old scale no longer serves.
        is_outgrown = self.constant | (is_young & (scale > _GROWTH * self.scale))
        if len(y) >= _FEWEST_FAR:
            is_far = abs(y - self.mean) > _FAR * self.scale
            far_share = is_far.mean(axis=None if self.shares_scale else 0)
            is_outgrown = is_outgrown | (far_share > _MOST_ROWS)
        is_outgrown = is_outgrown & ~constant
        self.mean = np.where(is_outgrown, mean, self.mean)
        self.scale = np.where(is_outgrown, scale, self.scale)
        self.constant = np.asarray(self.constant & ~is_outgrown)
        return bool(is_outgrown.any())

    def drop_scale(self) -> None:
        """Train on the targets as they are."""
        self.scaled = False
        self.shares_scale = False
        self.stays_positive = False
        self.keeps_threshold = False
        self.mean = np.zeros(())
        self.scale = np.ones(())
        self.constant = np.zeros((), bool)
        self.seen = None

    def encode(self, y: UserData) -> Nested:
        values = self.read(y)
        if self.out_features is None:
            self.learn(values, None)
        if not self._is_resized(values.shape[1:], self.row_shape):
            values = self._in_fitted_shape(values)
        if self.scaled:
            values = values - self.mean
            values /= self.scale
        return values

    def decode(self, y: Nested) -> Nested:
        return to_numpy(y) * self.scale + self.mean if self.scaled else to_numpy(y)

    def _moments(self, y: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        check_finite(y, "y", torch.float64, allow_nan=True)  # `Source` refuses NaN
        refuse_unscalable(y)
        mean, variance = moments(y, weight)
        if self.shares_scale:
            return np.asarray(mean.mean()), np.asarray(variance.mean() + mean.var())
        return np.asarray(mean), np.asarray(variance)

    def _standardization(
        self, mean: np.ndarray, variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what to subtract, what to divide by, and which targets are constant."""
        spread = np.sqrt(variance)
        constant = np.asarray(spread <= np.spacing(abs(mean)))
        if self.stays_positive:
            mean = np.where(constant, mean, np.maximum(mean - _SPREADS_ABOVE_FLOOR * spread, 0))
        return mean, np.where(constant, 1.0, spread), constant

    def _in_fitted_shape(self, y: np.ndarray) -> np.ndarray:
        if math.prod(y.shape[1:]) != self.out_features:
            raise ValueError(
                f"y has rows of shape {y.shape[1:]}, but the net was fitted on rows of shape "
                f"{self.row_shape}."
            )
        return y.reshape(len(y), *self.row_shape)

    # Outputs

    def centre(self, output: Nested) -> torch.Tensor:
        """Return the predictions, before any standardization is undone."""
        values = main_output(as_means(output))
        if self.log_rates:
            return values.exp()
        return values.sigmoid() if self.output == "logits" else values

    def in_target_units(self, output: Nested, target: Nested) -> tuple[Nested, Nested]:
        if not (self.scaled or self.log_rates or self.output == "logits"):
            return super().in_target_units(output, target)
        predicted = self.decode(Regression.centre(self, output).reshape(target.shape))
        actual = self.decode(target)
        return torch.as_tensor(predicted).to(target), torch.as_tensor(actual).to(target)

    def default_criterion(self) -> type[nn.Module] | None:
        return NegativeLogLikelihood if self.gives_distribution else nn.MSELoss

    def take_distribution(self, params: Params) -> bool:
        super().take_distribution(params)
        # Standardized targets would lie outside of most supports.
        if not (self.gives_distribution and self.scaled and params["scale_target"] == "auto"):
            return False
        self.drop_scale()
        return True

    def mean_and_std(self, output: Nested) -> tuple[np.ndarray, np.ndarray]:
        """Turn a batch's distribution into means and standard deviations, in the units of `y`."""
        mean = self.predictions(output)
        std = to_numpy(without_nan(std_of(output))).reshape(mean.shape)
        return mean, std * self.scale * ~self.constant if self.scaled else std

    def forget_output(self, params: Params) -> None:
        self.gives_distribution = False
        if self.output == "probabilities":
            self.output = "logits"

    def read_criterion(self, loss: Loss) -> None:
        self.log_rates = loss.takes_log_rates
        if loss.kind != "binary_logits":
            self.output = "auto"
        elif self.output == "auto":
            self.output = "logits"

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        mean = super().constant_output(y, like)
        if self.log_rates:
            return mean.log()
        return mean.logit() if self.output == "logits" else mean

    def inspect_output(self, output: Nested, y: Nested, loss: Loss, trials: Trials) -> Traits:
        if loss.kind is None and loss.criterion is not None:
            super().inspect_output(output, y, loss, trials)
        with contextlib.suppress(TypeError, ValueError):  # the user's loss may take any object
            shape = tuple(main_output(output).shape[1:])
            self.output_shape = shape if long_axes(shape) == long_axes(self.row_shape) else None
        if loss.kind == "binary_logits":
            traits = traits_of(values.reshape(len(values), -1) for values in trials(False))
            self.output = "probabilities" if traits.are_probabilities else "logits"
        return Traits()

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        output = loss.input(with_row_axis(output) if batch.n_rows == 1 else output)
        is_too_narrow = isinstance(output, torch.Tensor) and output.numel() < batch.y.numel()
        if loss.kind is None and not is_too_narrow:  # a wider output may hold variances, say
            return loss(*paired(output, batch.y, self.reshaped), batch.weight)
        if output.ndim == 2 < batch.y.ndim and output.numel() == batch.y.numel():
            output = output.reshape(batch.y.shape)  # as from a module built with `out_features`
        output = for_criterion(in_shape_of(output, batch.y), self.output, loss)
        if not self.keeps_threshold:
            return loss(output, batch.y, batch.weight)
        # This equals the loss on standardized targets, with the threshold standardized too.
        unit = float(self.scale)
        in_units = loss(output * unit, batch.y * unit, batch.weight)
        is_huber = loss.option("delta") is not None  # it is quadratic in the unit; SmoothL1 is not
        return in_units / (unit**2 if is_huber else unit)

    def predictions(self, output: Nested) -> np.ndarray:
        """Turn a batch's output into targets, in the shape and units of `y`."""
        values = Regression.centre(self, without_nan(as_means(output), finite=True))
        if self.out_features is None:  # built by `initialize`, without targets
            return to_numpy(values)
        if self._is_resized(values.shape[1:], self.output_shape):
            return self.decode(values).reshape(-1, *self._row_shape_of(values))
        rows = self.decode(self._in_rows(values, self.row_shape))
        if self.scaled and np.count_nonzero(self.constant):
            # A constant target has no scale that could shrink the module's error to its units.
            return np.where(self.constant, self.mean, rows)
        return rows

    def head(self, output: Nested, method: str) -> torch.Tensor:
        values = Regression.centre(self, output)
        if self.out_features is None:
            return values
        if self.scaled and not self.shares_scale:
            self._is_resized(values.shape[1:], self.output_shape)  # refuses other sizes
            values = self._in_rows(values, self.row_shape)
        else:
            values = self._in_rows(values, self._row_shape_of(values))
        if not self.scaled:
            return values
        values = values.double()  # as in `predict`: float32 would lose much beside a large mean
        scale = values.new_tensor(self.scale * ~self.constant)
        return values * scale + values.new_tensor(self.mean)

    def _in_rows(self, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if math.prod(values.shape[1:]) != math.prod(shape):
            raise ValueError(
                f"The module returns rows of shape {tuple(values.shape[1:])}, but y had rows of "
                f"shape {self.row_shape}. Use `forward` for the raw output."
            )
        return values.reshape(-1, *shape)

    def _row_shape_of(self, values: torch.Tensor) -> tuple[int, ...]:
        """Return the axes of a row of `y`, in the lengths that the output has now."""
        fitted = self.output_shape
        if fitted is None or len(fitted) != values.ndim - 1:
            return self.row_shape
        lengths = (n for n, then in zip(values.shape[1:], fitted, strict=True) if then != 1)
        return tuple(1 if n == 1 else next(lengths) for n in self.row_shape)

    def _is_resized(self, shape: Sequence[int], fitted: tuple[int, ...] | None) -> bool:
        """Tell whether rows have the `fitted` axes in other lengths, as larger images do."""
        if shape == fitted or fitted is None or self.output_shape is None:
            return False
        if [n == 1 for n in shape] != [n == 1 for n in fitted]:
            return False
        if self.scaled and not self.shares_scale:
            raise ValueError(
                f"scale_target has learned a scale per target in rows of shape {fitted}, so it "
                f"cannot serve rows of shape {tuple(shape)}. Fit with scale_target=False."
            )
        return True
