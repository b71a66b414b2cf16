"""Rebuilding an estimator from its file."""
