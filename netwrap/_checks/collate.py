from netwrap._checks.data import sorted_rows  # noqa: F401  # SHIM
