"""PyTorch Geometric's graphs. Each is a row, or each node is. The module gets them joined."""

import copy
import sys
from collections.abc import Callable, Sequence
from types import MappingProxyType

import torch
from torch.utils.data import DataLoader, IterableDataset

from netwrap._data.columns import to_numpy
from netwrap._data.rows import is_dataset, unwrapped
from netwrap._data.sequences import Collate
from netwrap._utils.nested import leaves
from netwrap._utils.params import signature
from netwrap._utils.types import Nested, Params, UserData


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


def first_graph(X: UserData) -> UserData:
    """Return the first graph of a list, a dataset or a loader; `None` for other data."""
    if "torch_geometric" not in sys.modules:
        return None
    data: UserData = getattr(X, "dataset", X) if isinstance(X, DataLoader) else unwrapped(X)
    if is_graph(data):
        return data
    has_items = isinstance(data, list | tuple) or is_dataset(data)
    if not has_items or isinstance(data, IterableDataset) or not len(data):
        return None
    first = data[0]
    return first if is_graph(first) else None


def has_node_targets(graph: UserData) -> bool:
    """Tell whether a graph's `y` has an entry for each of its nodes, and not for each graph."""
    n_targets = getattr(getattr(graph, "y", None), "shape", ())[:1]
    n_graphs = getattr(graph, "num_graphs", 1)
    return n_targets != (n_graphs,) and n_targets == (getattr(graph, "num_nodes", None),)


def with_node_targets(X: UserData, y: UserData) -> tuple[UserData, UserData]:
    """Move into a copy of a single graph the `y` that has come beside it for its nodes."""
    if y is None or not is_graph(X) or len(y) == getattr(X, "num_graphs", 1):
        return X, y
    targets = to_numpy(y)
    if len(targets) != X.num_nodes or targets.dtype.kind not in "biuf":
        raise ValueError(
            f"y must have a number for each of the graph's {X.num_nodes} nodes, but it has "
            f"{len(targets)} values of type {targets.dtype}."
        )
    graph = copy.copy(X)
    graph.y = torch.tensor(targets)
    return graph, None


def graph_collater(item: Nested) -> Collate | None:
    """Return the library's collate function, if a dataset's `item` holds a graph."""
    if "torch_geometric" not in sys.modules or not any(map(is_graph, leaves(item))):
        return None
    from torch_geometric.loader import DataLoader as GraphLoader

    return GraphLoader([item]).collate_fn


def call_on_graph(
    module: Callable[..., Nested], graph: object, more: Params = MappingProxyType({})
) -> Nested:
    """Pass a batch; or its attributes by name, to a `forward(x, edge_index, ...)`."""
    declared = signature(getattr(module, "forward", module)).parameters.values()
    named = [p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    n_required = sum(p.default is p.empty and p.name not in more for p in named)
    if n_required < 2:
        return module(copy.copy(graph), **more)  # it may assign to it, and run again on these rows
    arguments = {}
    for parameter in named:
        if parameter.name == "y":  # the module must not see the targets
            continue
        value = getattr(graph, parameter.name, None)
        if value is not None and not callable(value):  # `size`, for one, is a graph's method
            arguments[parameter.name] = value
    return module(**{**arguments, **more})
