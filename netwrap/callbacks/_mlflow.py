"""Tracking with MLflow."""


class MLflow:
    """Not written yet."""
