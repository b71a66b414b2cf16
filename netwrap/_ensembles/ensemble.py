"""Nets that differ by seed or fold."""


class NeuralNetEnsemble:
    """Not written yet."""
