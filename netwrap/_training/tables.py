"""Learning the encoding of a raw table, for a module that asks for one."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, Dataset

from netwrap._data.rows import is_record
from netwrap._data.source import Source
from netwrap._data.tables.encoding import TableEncoding
from netwrap._model.config import Config
from netwrap._model.model import Model


def first_encoding(config: Config, X: Any) -> TableEncoding | None:
    """Lay out all rows, as the module is built before some are held out."""
    if not config.recipes["module"].asks_for_table:
        if config.later["categorical_features"] is not None:
            raise ValueError(
                "categorical_features is set, but the module does not ask for a table. Use "
                "module=netwrap.TabularMLP, or one whose constructor requires `cardinalities`."
            )
        return None
    if isinstance(X, Dataset | DataLoader | Mapping) or is_record(X) or X is None:
        raise ValueError(
            f"The module requires `cardinalities`, so X must be a table, not a {type(X).__name__}. "
            "For data that you have encoded, set module__cardinalities."
        )
    if config.params.get("loader__collate_fn") is not None:
        raise ValueError("A table is encoded as a whole, so loader__collate_fn would not see it.")
    return TableEncoding.learn(X, config.later["categorical_features"])


def encoded_for_training(model: Model, train: Source) -> Source:
    """Learn the encoding again from the training rows alone, and read all rows with it."""
    X, table = train.inputs.original, model.reader.table
    model.take_table(TableEncoding.learn(X, rows=train.rows(), like=table))
    twin = copy.copy(train)
    twin.inputs = model.reader.read(X)
    return twin
