from netwrap._tasks.general import scan_targets  # noqa: F401  # SHIM
