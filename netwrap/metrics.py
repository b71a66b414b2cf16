"""Building blocks for writing custom metrics."""

from netwrap._utils.accumulators import Accumulator
from netwrap._utils.origins import export as _export

__all__ = ["Accumulator"]

_export(globals())
