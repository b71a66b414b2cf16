"""Noticing a graph whose held-out nodes would be trained on."""

import numpy as np

from netwrap._checks.catalog import refuse
from netwrap._data.columns import to_numpy
from netwrap._tasks.general import Task
from netwrap._utils.types import Params, UserData


def check_node_masks(params: Params, task: Task, graph: UserData) -> None:
    """Refuse labels outside a graph's `train_mask`, which the stock loss does not read."""
    if getattr(graph, "train_mask", None) is None or graph.y is None:
        return
    y = to_numpy(graph.y).reshape(graph.num_nodes, -1)
    has_label = ((y != task.ignore_label) & ~np.isnan(y)).any(1)
    if (has_label[:, None] & ~_splits(to_numpy(graph.train_mask), len(y))).any(0).all():
        refuse(
            params,
            "node_mask",
            "The graph has a train_mask, but its other nodes have labels too, and would be trained "
            "on. Pass y=graph.y.masked_fill(~graph.train_mask, -1) to a classifier with "
            "ignore_label=-1. For a regressor, fill in NaN, set allow_nan=True, and use a loss "
            "that leaves NaN out.",
        )


def _splits(mask: np.ndarray, n_nodes: int) -> np.ndarray:
    """Mark the training nodes, with a column for each split. The mask may list their positions."""
    if len(mask) == n_nodes and np.isin(mask, (0, 1)).all():
        return mask.reshape(n_nodes, -1).astype(bool)
    return np.isin(np.arange(n_nodes), mask)[:, None]
