"""A net as a step of a Pipeline."""


class NeuralNetTransformer:
    """Not written yet."""
