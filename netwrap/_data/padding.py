"""Joining the outputs of batches that were padded to different lengths."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from netwrap._data.inputs import Inputs, loader_options
from netwrap._data.lengths import row_lengths
from netwrap._data.sequences import pad_sequences
from netwrap._data.source import Source
from netwrap._utils.nested import leaves, map_leaves


class Padding:
    """What the batches of one pass tell of their padding."""

    def __init__(self, data: Inputs | Source) -> None:
        self.data = data
        self.current: Any = None  # the module's input for the batch whose output comes next
        self._shapes: list[list[tuple[int, ...]]] = []  # of a row of each input, by batch
        self._widths: list[int | None] = []  # of the mask or else the first sequence, by batch
        self._spans: list[np.ndarray | None] = []  # where the mask's rows start and stop, by batch

    def note(self) -> None:
        """Remember the current batch, in a few numbers for each row."""
        X = self.current
        shapes = row_shapes(X)
        self._shapes.append(shapes)
        mask = X.get("attention_mask") if isinstance(X, Mapping) else None
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            self._widths.append(next((shape[0] for shape in shapes if shape), None))
            self._spans.append(None)
            return
        is_token = mask.bool().cpu().numpy()
        starts = is_token.argmax(1)
        stops = is_token.shape[1] - is_token[:, ::-1].argmax(1)
        self._widths.append(is_token.shape[1])
        self._spans.append(np.stack([starts, stops], axis=1))

    @property
    def varies(self) -> bool:
        """Whether the last batch's rows have another shape than the first one's."""
        return self._shapes[-1] != self._shapes[0]

    def join(self, outputs: list[Any]) -> Any:
        """Join the outputs of all batches; those whose rows differ in shape, in a list of rows."""
        spans = self._own_spans()

        def join(*parts: Any) -> Any:
            if parts[0] is None:
                return None
            if len({part.shape[1:] for part in parts}) == 1:
                return torch.cat(parts) if torch.is_tensor(parts[0]) else np.concatenate(parts)
            rows = list(itertools.chain(*parts))
            if spans is None or len(spans) != len(rows) or not self._follows_input(parts):
                return rows
            return [row[start:stop] for row, (start, stop) in zip(rows, spans, strict=True)]

        return map_leaves(join, *outputs)

    def _follows_input(self, parts: tuple[Any, ...]) -> bool:
        """Tell whether an output has an entry for each position of the padded input."""
        # The first part may hold several batches of one shape.
        return [part.shape[1] for part in parts] == self._widths[-len(parts) :]

    def _own_spans(self) -> list[list[int]] | None:
        """Return where each row's own entries start and stop, if that is known."""
        masked = [spans for spans in self._spans if spans is not None]
        if len(masked) == len(self._spans):
            return np.concatenate(masked).tolist()
        inputs = self.data.inputs if isinstance(self.data, Source) else self.data
        collate = loader_options(inputs).get("collate_fn")
        if getattr(collate, "func", collate) is not pad_sequences:  # another may pad in front
            return None
        lengths = row_lengths(inputs, self.data.rows() if isinstance(self.data, Source) else None)
        return None if lengths is None else [[0, length] for length in lengths]


def row_shapes(data: Any) -> list[tuple[int, ...]]:
    """List the shape of a row of each array or tensor in `data`."""
    return [tuple(x.shape[1:]) for x in leaves(data) if isinstance(x, np.ndarray | torch.Tensor)]
