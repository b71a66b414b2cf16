"""Estimators for raw tables, with a tuned recipe."""
