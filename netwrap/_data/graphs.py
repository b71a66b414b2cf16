"""PyTorch Geometric's graphs. Each is a row; the module gets them joined into one `Batch`."""

import copy
import sys
from collections.abc import Callable, Sequence

from netwrap._data.sequences import Collate
from netwrap._utils.nested import leaves
from netwrap._utils.params import signature
from netwrap._utils.types import Nested, UserData


def is_graph(value: object) -> bool:
    """Tell whether `value` is a graph or a batch of them, without importing the library."""
    library = sys.modules.get("torch_geometric.data")
    return library is not None and isinstance(value, library.Data | library.HeteroData)


def as_graphs(X: UserData) -> Sequence[object] | None:
    """Return the graphs of a list, a batch or a single one; `None` for other data."""
    if is_graph(X):
        return X.to_data_list() if hasattr(X, "to_data_list") else [X]
    if isinstance(X, list | tuple) and X and is_graph(X[0]):
        return X
    return None


def graph_collater(item: Nested) -> Collate | None:
    """Return the library's collate function, if a dataset's `item` holds a graph."""
    if "torch_geometric" not in sys.modules or not any(map(is_graph, leaves(item))):
        return None
    from torch_geometric.loader import DataLoader

    return DataLoader([item]).collate_fn


def call_on_graph(module: Callable[..., Nested], graph: object) -> Nested:
    """Pass a batch; or its attributes by name, to a `forward(x, edge_index, ...)`."""
    declared = signature(getattr(module, "forward", module)).parameters.values()
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    n_required = sum(p.default is p.empty for p in named)
    if n_required < 2:
        return module(copy.copy(graph))  # it may assign to it, and run again on these rows
    arguments = {}
    for parameter in named:
        if parameter.name == "y":  # the module must not see the targets
            continue
        value = getattr(graph, parameter.name, None)
        if value is not None and not callable(value):  # `size`, for one, is a graph's method
            arguments[parameter.name] = value
    return module(**arguments)
