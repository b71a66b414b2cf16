from netwrap._storage.file import reading  # noqa: F401  # SHIM
