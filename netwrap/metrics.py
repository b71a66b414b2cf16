"""Building blocks for metrics of one's own."""

from netwrap._utils.accumulators import Accumulator

__all__ = ["Accumulator"]
