from netwrap._utils.errors import no_filters_left_behind  # noqa: F401  # SHIM
