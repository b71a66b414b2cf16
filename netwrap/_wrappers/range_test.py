"""The learning-rate range test."""


def find_lr() -> None:
    """Not written yet."""
    raise NotImplementedError
