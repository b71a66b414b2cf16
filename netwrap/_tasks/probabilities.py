from netwrap._tasks.outputs import Traits, traits_of  # noqa: F401  # SHIM
