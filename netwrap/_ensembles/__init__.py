"""Estimators made of several nets: by seed or fold, from checkpoints, and for raw tables."""
