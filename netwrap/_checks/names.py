from netwrap._checks.catalog import also_skipping, check_names, is_skipped, refuse  # noqa: F401  # SHIM
