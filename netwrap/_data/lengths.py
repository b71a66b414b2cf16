from netwrap._data.padding import labels_follow_rows, row_lengths  # noqa: F401  # SHIM
