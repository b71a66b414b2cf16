"""Predictors made of several nets."""
