"""Noticing a graph whose held-out nodes would be trained on."""

from netwrap._checks.catalog import refuse
from netwrap._data.columns import to_numpy
from netwrap._tasks.general import Task
from netwrap._utils.types import Params, UserData


def check_node_masks(params: Params, task: Task, graph: UserData) -> None:
    """Refuse labels outside a graph's `train_mask`, which the stock loss does not read."""
    mask = getattr(graph, "train_mask", None)
    if mask is None or mask.shape != graph.y.shape[:1]:
        return
    others = to_numpy(graph.y)[~to_numpy(mask).astype(bool)]
    if (others != task.ignore_label).any():
        refuse(
            params,
            "node_mask",
            "The graph has a train_mask, but its other nodes have labels too, and would be trained "
            "on. Pass y=graph.y.masked_fill(~graph.train_mask, -1) to a classifier with "
            "ignore_label=-1.",
        )
