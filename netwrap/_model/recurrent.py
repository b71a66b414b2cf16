from netwrap._model.runtime import flatten_rnns, rnns_on_cuda, with_backward  # noqa: F401  # SHIM
