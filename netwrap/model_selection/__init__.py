"""scikit-learn's searches and cross-validation, with nets of one shape trained together."""

from netwrap._utils.exports import export as _export
from netwrap.model_selection._search import (
    GridSearchCV,
    RandomizedSearchCV,
    cross_val_score,
    cross_validate,
)

__all__ = ["GridSearchCV", "RandomizedSearchCV", "cross_val_score", "cross_validate"]

_export(globals())
