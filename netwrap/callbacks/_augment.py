"""Changing training batches at random."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from netwrap._checks.names import is_skipped, refuse
from netwrap._data.batch import Batch
from netwrap._model.trials import ignoring_faults
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.nested import PerRow, leaves, map_leaves, map_tensors, to_device
from netwrap._utils.params import signature
from netwrap.callbacks._augment_checks import moves_pixels, rescaling

_IGNORED = -100  # in a classifier's batch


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
        function: Callable[..., Any],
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
            try:
                signature(function).bind(*"Xy"[: 1 + bool(self.targets)])
            except TypeError as error:
                raise TypeError(
                    f"Augment calls function(X), or with targets=True function(X, y): {error}."
                ) from None
        if ctx.task == "generation" and self.targets:
            raise ValueError("A GAN has no targets for Augment to change: leave targets unset.")
        self.function, self._is_first = to_device(function, ctx.device), True

    def on_batch_begin(self, ctx: Context, batch: Batch) -> Batch:
        is_gan = ctx.task == "generation"  # whose real rows are its targets
        scaling = ctx.target_scaling if self.targets or is_gan else None
        y = batch.y if scaling is None else batch.y * scaling[1] + scaling[0]
        X = y if is_gan else self._part(batch.X)
        new_X, new_y = self._apply(ctx, X, y)
        if self._is_first:
            self._is_first = False
            self._check_targets(ctx, X, y)
            self._check_scale(ctx, X, y, new_X)
        if is_gan:
            new_X, new_y = batch.X, new_X
        elif isinstance(batch.X, Mapping) and self.field is not None:
            new_X = {**batch.X, self.field: new_X}
        elif self.field is not None:
            new_X = tuple(new_X if n == self.field else x for n, x in enumerate(batch.X))
        if scaling is not None:
            if new_y.shape != y.shape:
                raise ValueError("Augment can resize targets only with scale_target=False.")
            new_y = (new_y - scaling[0]) / scaling[1]
        return Batch(new_X, new_y, batch.weight, batch.n_rows)

    def _part(self, X: Any) -> Any:
        if self.field is None:
            return X
        is_tuple = type(X) in (list, tuple)
        keys = list(X if isinstance(X, Mapping) else range(len(X) if is_tuple else 0))
        if self.field not in keys:
            raise ValueError(
                f"Augment's field={self.field!r} must name a field of X, which has "
                f"{keys or 'none: leave field unset'}."
            )
        return X[self.field]

    def _apply(self, ctx: Context, X: Any, y: Any) -> tuple[Any, Any]:
        # A dataset's batch may hold the user's own tensors.
        given = map_tensors(torch.clone, (X, y) if self.targets else (X,))
        if self.per_row:
            rows = [self._call(ctx, *row) for row in _rows(given)]
            results = tuple(map(_joined, given, zip(*rows, strict=True)))
        else:
            results = tuple(map(_listed, given, self._call(ctx, *given)))
        for before, after in zip(given, results, strict=True):
            if _count(after) != _count(before):
                raise ValueError(
                    f"Augment's function must return the {_count(before)} rows that it got, but "
                    f"returned {_count(after) or type(after).__name__}. If it takes one row at a "
                    "time, set per_row=True; if it takes targets, set targets=True."
                )
        return results if self.targets else (results[0], y)

    def _call(self, ctx: Context, X: Any, *y: Any) -> tuple[Any, ...]:
        is_transform = _is_transform(self.function)
        if is_transform and not isinstance(X, torch.Tensor):  # it would change only the first
            raise ValueError(
                f"A torchvision transform takes one tensor, but X is a {type(X).__name__}. Name "
                "the images in Augment(field=...); for a list of images, set per_row=True."
            )
        marked = [_marked(each, X) for each in y]
        if is_transform and y and ctx.task == "classification" and _is_map(y[0], X):
            # A second mask shows where the transform has padded.
            blank = _marked(torch.full_like(y[0], _IGNORED), X)
            X, labels, blank = self.function(X, *marked, blank)
            labels = labels.masked_fill(blank != _IGNORED, _IGNORED)
            for fill in _mask_fills(self.function):
                for position in np.flatnonzero(ctx.all_classes == fill):
                    labels = labels.masked_fill(blank == fill, int(position))
            result: Any = X, labels
        else:
            result = self.function(X, *marked) if y else (self.function(X),)
        is_whole = isinstance(result, list | tuple) and len(result) == 1 + len(y)
        if not is_whole or result[0] is None:
            wanted = "a pair (X, y), as targets=True" if y else "the new X, also after an edit"
            raise TypeError(f"Augment's function must return {wanted}.")
        return tuple(map_tensors(lambda x: x.as_subclass(torch.Tensor), result))

    def _check_targets(self, ctx: Context, X: Any, y: Any) -> None:
        """Refuse a function that moves pixels, while their masks or boxes stay."""
        if self.targets is not None or ctx.task == "generation":
            return
        position = _position_of_image(X, y)
        if position is None or is_skipped(ctx.params, "augment_targets"):
            return
        moves = False
        with ignoring_faults():  # the function may need whole batches
            few = _joined(X, tuple(_rows(X)[:2]))
            image = list(leaves(few))[position]

            def augment(replacement: torch.Tensor) -> torch.Tensor:
                given = map_tensors(lambda x: replacement if x is image else x, few)
                result: torch.Tensor = list(leaves(self._apply(ctx, given, None)[0]))[position]
                return result

            moves = moves_pixels(augment, image)
        if moves:
            refuse(
                ctx.params,
                "augment_targets",
                "Augment's function moves the pixels of the images, but not their masks or boxes. "
                "Set targets=True, so that function(X, y) returns both; a torchvision transform "
                "then does that by itself. If the targets should stay, set targets=False.",
            )

    def _check_scale(self, ctx: Context, X: Any, y: Any, new_X: Any) -> None:
        """Refuse a function that scales the inputs, which prediction would miss."""
        if is_skipped(ctx.params, "augment_scale"):
            return
        if factor := rescaling(X, new_X, lambda: self._apply(ctx, X, y)[0], ctx.device):
            refuse(
                ctx.params,
                "augment_scale",
                f"Augment's function multiplies the size of the values by {factor:.3g}, but "
                "validation and prediction get them as they are. Scale X before fit, or in the "
                "module. torchvision expects floats from 0 to 1.",
            )


def _is_transform(function: Any) -> bool:
    v2 = sys.modules.get("torchvision.transforms.v2")
    return v2 is not None and isinstance(function, v2.Transform)


def _mask_fills(transform: Any) -> set[Any]:
    """Collect the labels that a transform, or one of its steps, names as the fill of masks."""
    fill, mask = getattr(transform, "fill", None), sys.modules["torchvision.tv_tensors"].Mask
    own = np.ravel(fill.get(mask, ())).tolist() if isinstance(fill, Mapping) else ()
    steps = (*getattr(transform, "transforms", ()), *getattr(transform, "children", tuple)())
    return set(own).union(*map(_mask_fills, steps))


def _is_map(y: Any, X: Any) -> bool:
    """Tell whether `y` has a value for each pixel of `X`."""
    are_tensors = isinstance(y, torch.Tensor) and isinstance(X, torch.Tensor)
    return are_tensors and X.ndim > 2 and y.ndim > 1 and y.shape[-2:] == X.shape[-2:]


def _position_of_image(X: Any, y: Any) -> int | None:
    """Find among the leaves of `X` the first images that `y` has masks or boxes for."""
    has_boxes = isinstance(y, list | tuple) and all(map(_has_boxes, y))
    # In a list of rows the tensors have no batch axis.
    masks = [x for x in leaves(y) if torch.is_tensor(x) and x.ndim > (1 if _is_list(y) else 2)]
    for position, image in enumerate(leaves(X)):
        is_image = torch.is_tensor(image) and image.ndim > 2
        if is_image and (has_boxes or any(_is_map(mask, image) for mask in masks)):
            return position
    return None


def _has_boxes(y: Any) -> bool:
    return isinstance(y, Mapping) and type(y.get("boxes")) is torch.Tensor


def _marked(y: Any, X: Any) -> Any:
    """Give masks and boxes the types without which torchvision would leave them as they are."""
    kinds = sys.modules.get("torchvision.tv_tensors")
    if kinds is None or not isinstance(X, torch.Tensor):
        return y

    def mark(part: Any) -> Any:
        if _has_boxes(part):
            boxes = kinds.BoundingBoxes(part["boxes"], format="XYXY", canvas_size=X.shape[-2:])
            return _marked({**part, "boxes": boxes}, X)
        return kinds.Mask(part) if type(part) is torch.Tensor and _is_map(part, X) else part

    return map_leaves(mark, y, is_leaf=_has_boxes)


def _columns(data: Any) -> list[Any]:
    """List the tensors in `data`, and the lists that hold an entry per row."""
    found: list[Any] = []
    map_leaves(found.append, data, is_leaf=_is_list)
    return [part for part in found if part is not None]


def _is_list(data: Any) -> bool:
    return isinstance(data, PerRow)


def _listed(before: Any, after: Any) -> Any:
    return PerRow(after) if _is_list(before) and isinstance(after, list | tuple) else after


def _count(data: Any) -> int | None:
    first: Any = next(iter(_columns(data)), None)
    return len(first) if _is_list(first) or (torch.is_tensor(first) and first.ndim) else None


def _rows(data: Any) -> list[Any]:
    count, *others = set(map(_count, _columns(data)))
    if others or count is None:
        raise ValueError("Augment(per_row=True) needs tensors or lists with one entry per row.")
    return [
        map_leaves(lambda x, row=row: None if x is None else x[row], data, is_leaf=_is_list)
        for row in range(count)
    ]


def _joined(like: Any, rows: tuple[Any, ...]) -> Any:
    def join(column: Any, *parts: Any) -> Any:
        return None if column is None else PerRow(parts) if _is_list(column) else torch.stack(parts)

    try:
        return map_leaves(join, like, *rows, is_leaf=_is_list)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"Augment's function must return tensors of one shape for all rows: {error}."
        ) from error
