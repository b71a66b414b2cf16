"""An ensemble's `to_module`, `encode` and `export`."""


class ExportingEnsemble:
    """The methods that take an ensemble out of scikit-learn."""
