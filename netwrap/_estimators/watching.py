# ruff: noqa
# fmt: off
from netwrap._estimators.reporting import has_sklearn_callbacks as is_watched  # SHIM
