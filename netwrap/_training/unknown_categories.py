"""Giving the code of unknown categories a meaning, in a module whose training never saw it."""

import numpy as np
import torch

from netwrap._checks.dry_run import Call, WatchCalls
from netwrap._data.tables.encoding import Encoded
from netwrap._model.model import Model
from netwrap._model.seeds import preserved_generators
from netwrap._modules.tabular import TabularMLP

_MOST_ROWS = 2048  # whose mean embedding is taken


def center_unknown_categories(model: Model, rows: Encoded) -> None:
    """Make an embedding's untrained vector for the code 0 the mean of the training `rows`' ones.

    It would be random. The module is run with and without that code, to see where it is looked up.
    """
    module = model.components["module"]
    is_untrained = rows.categories.all(0)
    if type(module) is TabularMLP or not is_untrained.any():  # which starts them without effect
        return
    some = np.linspace(0, len(rows.numbers) - 1, min(len(rows.numbers), _MOST_ROWS), dtype=int)
    known = _lookups(model, rows.numbers[some], rows.categories[some])
    unknown = _lookups(model, rows.numbers[some], rows.categories[some] * ~is_untrained)
    for (table, indices), (_, other_indices) in zip(known, unknown, strict=False):
        for column, other in zip(indices.T, other_indices.T, strict=False):
            if (other == other[0]).all() and not (indices == other[0]).any():
                table.data[other[0]] = table.data[column].mean(0)


def _lookups(
    model: Model, numbers: np.ndarray, categories: np.ndarray
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """List the embedding tables that the module reads, each with the indices by row."""
    found = []

    def note(seen: Call) -> None:
        if seen.name == "embedding" and len(seen.args) > 1:
            indices, table = seen.args[:2]
            if table.is_floating_point() and indices.shape[:1] == (len(numbers),):
                found.append((table, indices.reshape(len(numbers), -1)))

    inputs = model.runtime.place_inputs((torch.from_numpy(numbers), torch.from_numpy(categories)))
    runtime = model.runtime
    with (
        preserved_generators(runtime.device),
        model.evaluating(),
        runtime.autocast(),
        WatchCalls(note),
    ):
        model.components["module"](*inputs)
    return found
