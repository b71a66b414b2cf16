"""Building blocks for metrics of one's own."""

from netwrap._accumulators import Accumulator

__all__ = ["Accumulator"]
