"""scikit-learn's searches and cross-validation, with nets of one shape trained together."""

from netwrap import stored as _stored
from netwrap._storage import legacy as _legacy
from netwrap._utils.origins import export as _export
from netwrap.model_selection._search import (
    GridSearchCV,
    HalvingGridSearchCV,
    HalvingRandomSearchCV,
    RandomizedSearchCV,
)
from netwrap.model_selection._targets import _PositionScorer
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
_stored.register({"PositionScorer": _PositionScorer})
_legacy.serve_old_names()
