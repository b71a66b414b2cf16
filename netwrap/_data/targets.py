from netwrap._data.sequences import (  # noqa: F401  # SHIM
    IGNORED,
    TARGET_KEYS,
    Labels,
    are_records,
    length_of,
    objects,
    ragged_rows,
)
