"""`save`, `load`, `trim`, `to_module`, `encode` and `export`."""

from netwrap._estimators.exporting import Exporting
from netwrap._estimators.storing import Storing


class Portable(Exporting, Storing):
    """The methods that store an estimator, or take it out of scikit-learn."""
