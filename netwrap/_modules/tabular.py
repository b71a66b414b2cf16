"""The built-in module for tables."""


class TabularMLP:
    """Not written yet."""
