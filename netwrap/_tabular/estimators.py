from netwrap._ensembles.tabular import TabularClassifier, TabularRegressor  # noqa: F401  # SHIM
