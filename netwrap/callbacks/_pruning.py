"""Reporting to an Optuna trial."""


class OptunaPruning:
    """Not written yet."""
