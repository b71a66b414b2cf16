"""Changing training batches."""


class Augment:
    """Not written yet."""
