from netwrap._model.modes import IN_PREDICTION, IN_VALIDATION, WithDropout  # noqa: F401  # SHIM
