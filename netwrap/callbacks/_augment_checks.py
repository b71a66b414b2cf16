"""What an augmentation does, found by calling it. The global generators stay as they were."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from netwrap._model.seeds import preserved_generators
from netwrap._utils.nested import leaves

_DRAWS = 16  # a random flip is missed by all of them once in 65,536 fits
_LARGEST_FACTOR = 10  # by which an augmentation may scale the values, in its median draw
# The pixels to change: off the axes and diagonals, which a flip or a transposition leaves in place.
_PLACES = ((0.25, 0.65), (0.1, 0.35), (0.7, 0.15), (0.65, 0.9))
# Shares of the change that is made to one pixel:
_ARRIVES = 0.4  # at least this much shows at another place, also after interpolation
_STAYS = 0.05  # and at most this much where it was made


def moves_pixels(augment: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor) -> bool:
    """Change one pixel, and tell whether the same draw shows that change elsewhere.

    Noise cancels out between the two results. A blur or a change of colour keeps it in place.
    """
    height, width = images.shape[-2:]
    low, high = images.min(), images.max()

    def peek(given: torch.Tensor) -> torch.Tensor:
        with preserved_generators(images.device):
            return augment(given).float()

    with preserved_generators(images.device):
        for down, across in itertools.islice(itertools.cycle(_PLACES), _DRAWS):
            pixel = (..., int(down * height), int(across * width))
            marked = images.clone()
            marked[pixel] = torch.where(images[pixel] - low < high - images[pixel], high, low)
            size = float((marked.float() - images.float()).abs().max())
            plain, changed = peek(images), peek(marked)
            if plain.shape[-2:] != images.shape[-2:]:
                return True
            difference = (changed - plain).abs()
            arrives = difference.max() > _ARRIVES * size
            has_moved = arrives and difference[pixel].max() < _STAYS * size
            # A function with a generator of its own may have drawn twice.
            if has_moved and plain.equal(peek(images)) and changed.equal(peek(marked)):
                return True
            augment(images)  # on to the next draw
    return False


def rescaling(X: Any, first: Any, draw: Callable[[], Any], device: torch.device) -> float | None:
    """Return the factor by which draws scale `X`, if it is too large for an augmentation."""
    if _is_moderate(_factor(X, first)):
        return None
    with preserved_generators(device):  # one draw of a random gain may be extreme
        factor = statistics.median(_factor(X, draw()) for _ in range(_DRAWS))
    return None if _is_moderate(factor) else factor


def _is_moderate(factor: float) -> bool:
    return 1 / _LARGEST_FACTOR < factor < _LARGEST_FACTOR


def _factor(before: Any, after: Any) -> float:
    """Compare the largest and the mean sizes, and return the ratio that is nearer to 1.

    Erasing an outlier changes mainly the first, and noise on sparse values mainly the second.
    """
    old, new = _sizes(before), _sizes(after)
    if not (old.any() and new.any()):
        return 1.0
    ratios = [float(new.max() / old.max()), float(new.mean() / old.mean())]
    return min(ratios, key=lambda ratio: max(ratio, 1 / ratio))


def _sizes(data: Any) -> torch.Tensor:
    floats = [x for x in leaves(data) if torch.is_tensor(x) and x.is_floating_point()]
    sizes = [x.detach().to_dense().flatten().abs().float().nan_to_num(0, 0) for x in floats]
    return torch.cat(sizes) if sizes else torch.zeros(0)
