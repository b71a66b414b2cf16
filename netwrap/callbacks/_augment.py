"""Changing training batches at random, and checking what the function does to them."""

import dataclasses
import inspect
import itertools
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from netwrap._checks.catalog import is_skipped, refuse
from netwrap._data.batch import Batch
from netwrap._model.seeds import preserved_generators
from netwrap._model.snapshot import ignoring_errors
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.nested import PerRow, leaves, map_leaves, map_tensors, to_device
from netwrap._utils.params import signature
from netwrap._utils.types import Nested
from netwrap.callbacks._rules import check_fields

_IGNORED_LABEL = -100  # in a classifier's batch

# For the checks on the first batch:
_DRAWS = 16  # a random flip is missed by all of them once in 65,536 fits
_LARGEST_FACTOR = 10  # by which an augmentation may scale the values, in its median draw
# The pixels to perturb, as shares of the height and the width. They are off the axes and the
# diagonals, which a flip or a transposition leaves in place.
_PROBED_PIXELS = ((0.25, 0.65), (0.1, 0.35), (0.7, 0.15), (0.65, 0.9))
# A pixel has moved if, of the change that is made to it,
_LEAST_SHARE_ELSEWHERE = 0.4  # this much shows at another place, also after interpolation,
_MOST_SHARE_IN_PLACE = 0.05  # and no more than this where it was made


class Augment(Callback):
    """Change each training batch with a function. Validation and prediction see the rows as given.

    The function gets copies, on the fit's device, before `Mixup` does. If it draws from the global
    generators of torch, NumPy or ``random``, the fit's seed fixes what it draws.

    Parameters
    ----------
    function : callable
        ``function(X)`` returns the new inputs. It may be a transform of torchvision's ``v2``.
    targets : bool, optional
        With true, ``function(X, y)`` returns both. Masks and boxes are marked for torchvision, so
        they follow their image. Left unset it is false, and a function that moves pixels away from
        their masks or boxes is refused.
    per_row : bool, default=False
        Call the function on each row, without the batch axis. A torchvision transform draws once
        per call, so by default all images of a batch get the same flip or crop.
    field : str or int, optional
        The key of a dict, or the position in a tuple, that the function gets in place of ``X``.

    Examples
    --------
    >>> import torch
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> jitter = Augment(lambda X: X + 0.1 * torch.randn_like(X))
    >>> NeuralNetClassifier(callbacks=[jitter], random_state=0).fit(X, y).score(X, y) > 0.9
    True
    """

    run_stage = "prepare"

    def __init__(
        self,
        function: Callable[..., Nested],
        *,
        targets: bool | None = None,
        per_row: bool = False,
        field: str | int | None = None,
    ) -> None:
        self.function = function
        self.targets = targets
        self.per_row = per_row
        self.field = field

    def on_train_begin(self, ctx: Context) -> None:
        function = self.function
        if isinstance(function, type) or not callable(function):
            raise TypeError(f"Augment needs a function or a transform instance, got {function!r}.")
        if inspect.isfunction(function):
            arguments = ("X", "y") if self.targets else ("X",)
            try:
                signature(function).bind(*arguments)
            except TypeError as error:
                raise TypeError(
                    f"Augment calls function(X), or with targets=True function(X, y): {error}."
                ) from None
        if ctx.task == "generation" and self.targets:
            raise ValueError("A GAN has no targets for Augment to change: leave targets unset.")
        self.function = to_device(function, ctx.device)
        self._is_first = True

    def on_batch_begin(self, ctx: Context, batch: Batch) -> Batch:
        is_gan = ctx.task == "generation"  # its real rows are the batch's targets
        # The function gets targets in the user's units, and not standardized.
        scaling = ctx.target_scaling if self.targets or is_gan else None
        y = batch.y
        if scaling is not None:
            mean, scale = scaling
            y = y * scale + mean

        X = y if is_gan else self._select_field(batch.X)
        new_X, new_y = self._augment(ctx, X, y)
        if self._is_first:
            self._is_first = False
            self._check_targets(ctx, X, y)
            self._check_scale(ctx, X, y, new_X)

        if is_gan:
            new_y = new_X
            new_X = batch.X
        elif self.field is not None:
            new_X = _with_field(batch.X, self.field, new_X)
        if scaling is not None:
            if new_y.shape != y.shape:
                raise ValueError("Augment can resize targets only with scale_target=False.")
            new_y = (new_y - mean) / scale
        return dataclasses.replace(batch, X=new_X, y=new_y)

    def _select_field(self, X: Nested) -> Nested:
        if self.field is None:
            return X
        check_fields("Augment", "field", self.field, [self.field], X)
        return X[self.field]

    def _augment(self, ctx: Context, X: Nested, y: Nested) -> tuple[Nested, Nested]:
        """Return the new inputs and targets of a batch."""
        # The function gets copies, as a dataset's batch may hold the user's tensors.
        arguments = map_tensors(torch.clone, (X, y) if self.targets else (X,))
        if self.per_row:
            row_results = [self._call(ctx, *row) for row in _split_rows(arguments)]
            by_argument = zip(*row_results, strict=True)
            results = list(map(_join_rows, arguments, by_argument))
        else:
            results = list(map(_keep_per_row, arguments, self._call(ctx, *arguments)))

        for argument, result in zip(arguments, results, strict=True):
            n_given = _count_rows(argument)
            n_returned = _count_rows(result)
            if n_returned != n_given:
                returned = n_returned if n_returned else type(result).__name__
                raise ValueError(
                    f"Augment's function must return the {n_given} rows that it got, but "
                    f"returned {returned}. If it takes one row at a "
                    "time, set per_row=True; if it takes targets, set targets=True."
                )
        new_y = results[1] if self.targets else y
        return results[0], new_y

    def _call(self, ctx: Context, X: Nested, y: Nested = None) -> tuple[Nested, ...]:
        """Call the function once, and return `(X,)` or, with `targets`, `(X, y)`."""
        is_transform = _is_torchvision_transform(self.function)
        if is_transform and not isinstance(X, torch.Tensor):  # it would change only the first
            raise ValueError(
                f"A torchvision transform takes one tensor, but X is a {type(X).__name__}. Name "
                "the images in Augment(field=...); for a list of images, set per_row=True."
            )
        result: Nested
        if not self.targets:
            result = (self.function(X),)
        elif is_transform and ctx.task == "classification" and _is_per_pixel(y, X):
            result = _transform_with_labels(self.function, X, y, ctx.all_classes)
        else:
            result = self.function(X, _as_tv_tensors(y, X))

        n_wanted = 2 if self.targets else 1
        if not isinstance(result, list | tuple) or len(result) != n_wanted or result[0] is None:
            if self.targets:
                raise TypeError("Augment's function must return a pair (X, y), as targets=True.")
            raise TypeError("Augment's function must return the new X, also after an edit.")
        # torchvision's subclasses would slow down each operation of the module.
        return tuple(map_tensors(lambda tensor: tensor.as_subclass(torch.Tensor), result))

    def _check_targets(self, ctx: Context, X: Nested, y: Nested) -> None:
        """Refuse a function that moves pixels, while their masks or boxes stay."""
        if self.targets is not None or ctx.task == "generation":
            return
        position = _position_of_images(X, y)
        if position is None or is_skipped(ctx.params, "augment_targets"):
            return
        moves = False
        with ignoring_errors():  # the function may need whole batches
            two_rows = _join_rows(X, _split_rows(X)[:2])
            images = leaves(two_rows)[position]

            def augment(replacement: torch.Tensor) -> torch.Tensor:
                given = map_tensors(lambda x: replacement if x is images else x, two_rows)
                new_X, _ = self._augment(ctx, given, None)
                new_images: torch.Tensor = leaves(new_X)[position]
                return new_images

            moves = _moves_pixels(augment, images)
        if moves:
            refuse(
                ctx.params,
                "augment_targets",
                "Augment's function moves the pixels of the images, but not their masks or boxes. "
                "Set targets=True, so that function(X, y) returns both; a torchvision transform "
                "then does that by itself. If the targets should stay, set targets=False.",
            )

    def _check_scale(self, ctx: Context, X: Nested, y: Nested, new_X: Nested) -> None:
        """Refuse a function that scales the inputs, which prediction would miss."""
        if is_skipped(ctx.params, "augment_scale") or _is_moderate(_scale_factor(X, new_X)):
            return
        factors = []
        with preserved_generators(ctx.device):
            for _ in range(_DRAWS):  # one draw of a random gain may be extreme
                drawn_X, _ = self._augment(ctx, X, y)
                factors.append(_scale_factor(X, drawn_X))
        factor = statistics.median(factors)
        if not _is_moderate(factor):
            refuse(
                ctx.params,
                "augment_scale",
                f"Augment's function multiplies the size of the values by {factor:.3g}, but "
                "validation and prediction get them as they are. Scale X before fit, or in the "
                "module. torchvision expects floats from 0 to 1.",
            )


# Fields and rows of a batch. A column is a tensor, or a `PerRow` list for rows of unequal shapes.


def _with_field(X: Nested, field: str | int, value: Nested) -> Nested:
    if isinstance(X, Mapping):
        return {**X, field: value}
    return tuple(value if position == field else old for position, old in enumerate(X))


def _is_per_row(data: object) -> bool:
    return isinstance(data, PerRow)


def _keep_per_row(argument: Nested, result: Nested) -> Nested:
    """Mark the plain list that a function returns for a `PerRow` as one too."""
    if isinstance(argument, PerRow) and isinstance(result, list | tuple):
        return PerRow(result)
    return result


def _columns(data: Nested) -> list[Nested]:
    found: list[Nested] = []
    map_leaves(found.append, data, is_leaf=_is_per_row)
    return [column for column in found if column is not None]


def _count_rows(data: Nested) -> int | None:
    """Return the length of the first column, if it has one."""
    columns = _columns(data)
    if not columns:
        return None
    first = columns[0]
    if isinstance(first, PerRow) or (isinstance(first, torch.Tensor) and first.ndim > 0):
        return len(first)
    return None


def _split_rows(data: Nested) -> list[Nested]:
    n_rows, *other_counts = {_count_rows(column) for column in _columns(data)}
    if other_counts or n_rows is None:
        raise ValueError("Augment(per_row=True) needs tensors or lists with one entry per row.")

    def select(row: int) -> Nested:
        return map_leaves(
            lambda column: None if column is None else column[row], data, is_leaf=_is_per_row
        )

    return [select(row) for row in range(n_rows)]


def _join_rows(like: Nested, rows: Sequence[Nested]) -> Nested:
    """Undo `_split_rows(like)`."""

    def join(column: Nested, *entries: Nested) -> PerRow | torch.Tensor | None:
        if column is None:
            return None
        if isinstance(column, PerRow):
            return PerRow(entries)
        return torch.stack(entries)

    try:
        return map_leaves(join, like, *rows, is_leaf=_is_per_row)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"Augment's function must return tensors of one shape for all rows: {error}."
        ) from error


# Masks and boxes. torchvision is never imported here: if the user has not, nothing needs it.


def _is_torchvision_transform(function: object) -> bool:
    v2 = sys.modules.get("torchvision.transforms.v2")
    return v2 is not None and isinstance(function, v2.Transform)


def _is_per_pixel(y: object, X: object) -> bool:
    """Tell whether `y` has a value for each pixel of `X`."""
    if not isinstance(y, torch.Tensor) or not isinstance(X, torch.Tensor):
        return False
    return X.ndim > 2 and y.ndim > 1 and y.shape[-2:] == X.shape[-2:]


def _has_boxes(y: object) -> bool:
    """Tell whether `y` is a detector's target whose boxes are still a plain tensor."""
    return isinstance(y, Mapping) and type(y.get("boxes")) is torch.Tensor


def _as_tv_tensors(y: Nested, X: Nested) -> Nested:
    """Give masks and boxes the types without which torchvision would leave them as they are."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    if tv_tensors is None or not isinstance(X, torch.Tensor):
        return y

    def convert(part: Nested) -> Nested:
        if _has_boxes(part):
            boxes = tv_tensors.BoundingBoxes(part["boxes"], format="XYXY", canvas_size=X.shape[-2:])
            return _as_tv_tensors({**part, "boxes": boxes}, X)  # it may have masks too
        if type(part) is torch.Tensor and _is_per_pixel(part, X):
            return tv_tensors.Mask(part)
        return part

    return map_leaves(convert, y, is_leaf=_has_boxes)


def _transform_with_labels(
    transform: Callable[..., Nested],
    X: torch.Tensor,
    labels: torch.Tensor,
    classes: np.ndarray | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Transform images with a label per pixel. Padding is ignored, unless its fill is a class.

    The labels are positions in `classes`, so torchvision's fill of 0 would pass for the first
    class. A second mask, which starts out as all ignored, shows where the transform has padded.
    """
    padding = torch.full_like(labels, _IGNORED_LABEL)
    X, labels, padding = transform(X, _as_tv_tensors(labels, X), _as_tv_tensors(padding, X))
    labels = labels.masked_fill(padding != _IGNORED_LABEL, _IGNORED_LABEL)
    for fill in _mask_fills(transform):
        for position in np.flatnonzero(classes == fill):
            labels = labels.masked_fill(padding == fill, int(position))
    return X, labels


def _mask_fills(transform: object) -> set[float]:
    """Collect the labels that a transform, or one of its steps, names as the fill of masks."""
    fills: set[float] = set()
    fill_by_type = getattr(transform, "fill", None)
    if isinstance(fill_by_type, Mapping):
        mask_type = sys.modules["torchvision.tv_tensors"].Mask
        fills.update(np.ravel(fill_by_type.get(mask_type, ())).tolist())
    steps = list(getattr(transform, "transforms", ()))
    if hasattr(transform, "children"):
        steps += transform.children()
    for step in steps:
        fills |= _mask_fills(step)
    return fills


def _position_of_images(X: Nested, y: Nested) -> int | None:
    """Find among the leaves of `X` the first images that `y` has masks or boxes for."""
    has_boxes = isinstance(y, list | tuple) and all(map(_has_boxes, y))
    mask_ndim = 2 if isinstance(y, PerRow) else 3  # in a list of rows, there is no batch axis
    masks = [leaf for leaf in leaves(y) if torch.is_tensor(leaf) and leaf.ndim >= mask_ndim]
    for position, leaf in enumerate(leaves(X)):
        is_image = torch.is_tensor(leaf) and leaf.ndim > 2
        if is_image and (has_boxes or any(_is_per_pixel(mask, leaf) for mask in masks)):
            return position
    return None


# What a function does, found by calling it


def _moves_pixels(augment: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor) -> bool:
    """Perturb one pixel, and tell whether the same random draw shows that change elsewhere.

    Noise cancels out between the two results. A blur or a change of colour keeps it in place.
    """
    height, width = images.shape[-2:]
    lowest = images.min()
    highest = images.max()

    def with_same_draw(given: torch.Tensor) -> torch.Tensor:
        with preserved_generators(images.device):
            return augment(given).float()

    with preserved_generators(images.device):
        for down, across in itertools.islice(itertools.cycle(_PROBED_PIXELS), _DRAWS):
            pixel = (..., int(down * height), int(across * width))
            is_dark = images[pixel] - lowest < highest - images[pixel]
            perturbed = images.clone()
            perturbed[pixel] = torch.where(is_dark, highest, lowest)
            change = float((perturbed.float() - images.float()).abs().max())

            baseline = with_same_draw(images)
            result = with_same_draw(perturbed)
            if baseline.shape[-2:] != images.shape[-2:]:  # it crops or resizes
                return True
            difference = (result - baseline).abs()
            shows_somewhere = difference.max() > _LEAST_SHARE_ELSEWHERE * change
            has_moved = shows_somewhere and difference[pixel].max() < _MOST_SHARE_IN_PLACE * change
            if has_moved:
                # A function with a private generator gives two draws, which proves nothing.
                is_repeatable = baseline.equal(with_same_draw(images))
                if is_repeatable and result.equal(with_same_draw(perturbed)):
                    return True
            augment(images)  # moves the generators on to the next draw
    return False


def _is_moderate(factor: float) -> bool:
    return 1 / _LARGEST_FACTOR < factor < _LARGEST_FACTOR


def _scale_factor(before: Nested, after: Nested) -> float:
    """Compare the largest and the mean magnitudes, and return the ratio that is nearer to 1.

    Erasing an outlier changes mainly the first, and noise on sparse values mainly the second.
    """
    old = _magnitudes(before)
    new = _magnitudes(after)
    if not old.any() or not new.any():
        return 1.0
    ratios = [float(new.max() / old.max()), float(new.mean() / old.mean())]
    return min(ratios, key=lambda ratio: max(ratio, 1 / ratio))


def _magnitudes(data: Nested) -> torch.Tensor:
    """Return the absolute values of all floats in `data`, with 0 for those that are not finite."""
    parts = []
    for leaf in leaves(data):
        if torch.is_tensor(leaf) and leaf.is_floating_point():
            values = leaf.detach().to_dense().flatten()
            parts.append(values.abs().float().nan_to_num(nan=0, posinf=0))
    return torch.cat(parts) if parts else torch.zeros(0)
