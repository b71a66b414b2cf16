"""The unit of a search's work, and the record of how it ran."""

from dataclasses import dataclass
from typing import Any

import torch

PACKED, SHARED, ALONE = "packed", "shared", "one by one"


class Unpackable(Exception):
    """A pack could not give the results of plain fits. The message says why."""


@dataclass
class Fit:
    """One candidate on one split."""

    candidate: int
    split: int
    arguments: dict[str, Any]  # scikit-learn's, for this fit
    fold: Any = None  # equal for fits whose nets get the same rows; `None` if there is no net
    generator_state: torch.Tensor | None = None  # what an unseeded net draws its seed from

    how: str = ALONE
    pack: Any = None
    why: str = ""

    # These stay in the process that does the work.
    net: Any = None
    error: Exception | None = None
    seconds: float = 0.0
