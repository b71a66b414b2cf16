from netwrap._data.batch import Casts, tensors  # noqa: F401  # SHIM
