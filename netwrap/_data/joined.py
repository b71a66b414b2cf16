from netwrap._data.source import Joined  # noqa: F401  # SHIM
