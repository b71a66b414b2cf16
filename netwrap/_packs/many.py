from netwrap._packs.scheduling import examine, fit_many  # noqa: F401  # SHIM
