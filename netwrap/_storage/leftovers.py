from netwrap._storage.atomic import remove_leftovers  # noqa: F401  # SHIM
