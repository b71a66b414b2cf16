from netwrap._model.inference import first_batch, first_rows  # noqa: F401  # SHIM
