# ruff: noqa
# fmt: off
from netwrap._model.model import Model as Parts, Progress, reader_for  # SHIM
