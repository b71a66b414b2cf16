from netwrap._checks.module import unsorted_classes  # noqa: F401  # SHIM
