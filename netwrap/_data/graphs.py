"""PyTorch Geometric's graphs. Each is a row; the module gets them joined into one `Batch`."""

import sys
from collections.abc import Sequence
from typing import Any

from netwrap._utils.nested import leaves


def is_graph(value: Any) -> bool:
    """Tell whether `value` is a graph or a batch of them, without importing the library."""
    library = sys.modules.get("torch_geometric.data")
    return library is not None and isinstance(value, library.Data | library.HeteroData)


def as_graphs(X: Any) -> Sequence[Any] | None:
    """Return the graphs of a list, a batch or a single one; `None` for other data."""
    if is_graph(X):
        return X.to_data_list() if hasattr(X, "to_data_list") else [X]
    return X if isinstance(X, list | tuple) and X and is_graph(X[0]) else None


def graph_collater(item: Any) -> Any:
    """Return the library's collate function, if a dataset's `item` holds a graph."""
    if "torch_geometric" not in sys.modules or not any(map(is_graph, leaves(item))):
        return None
    from torch_geometric.loader import DataLoader

    return DataLoader([item]).collate_fn
