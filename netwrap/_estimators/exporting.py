"""`to_module`, `encode` and `export`."""


class Exporting:
    """Not written yet."""
