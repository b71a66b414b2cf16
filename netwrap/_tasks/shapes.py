from netwrap._tasks.outputs import Broadcasts, with_row_axis  # noqa: F401  # SHIM
