"""A raw table in, a strong model out."""


class TabularClassifier:
    """Not written yet."""


class TabularRegressor:
    """Not written yet."""
