from netwrap._history.history import infer_mode  # noqa: F401  # SHIM
