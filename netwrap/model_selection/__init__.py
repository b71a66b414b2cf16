"""scikit-learn's searches and cross-validation, with nets of one shape trained together."""

from netwrap._utils.exports import export as _export
from netwrap.model_selection import _search
from netwrap.model_selection._search import (
    GridSearchCV,
    HalvingGridSearchCV,
    HalvingRandomSearchCV,
    RandomizedSearchCV,
)
from netwrap.model_selection._validation import cross_val_predict, cross_val_score, cross_validate

__all__ = [
    "GridSearchCV",
    "HalvingGridSearchCV",
    "HalvingRandomSearchCV",
    "RandomizedSearchCV",
    "cross_val_predict",
    "cross_val_score",
    "cross_validate",
]

_export(globals())
# Pickles of format 1 name these two in their first home.
vars(_search).update(cross_validate=cross_validate, cross_val_score=cross_val_score)
