"""An ensemble's `save`, `load` and `trim`."""


class StoringEnsemble:
    """The methods that write and read an ensemble's file."""
