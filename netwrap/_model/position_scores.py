from netwrap._model.validation import validation_for  # noqa: F401  # SHIM
