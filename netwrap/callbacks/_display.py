"""What `verbose` shows: a table of the epochs, and a progress bar."""

import sys

from netwrap._data.batch import Batch
from netwrap._history.rendering import Records, cell, columns
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra
from netwrap._utils.types import Nested

_MIN_WIDTH = 8  # of a column of numbers, so that later rows line up with the first


class EpochTable(Callback):
    """Prints a row per epoch, with a star beside each value that is the best so far."""

    run_stage = "report"

    def on_train_begin(self, ctx: Context) -> None:
        self._best = Records(ctx.mode_of)
        for row in ctx.history:
            self._best.broken_by(row)
        # The rows of repeated `partial_fit` calls go under one header.
        self._names = columns(ctx.history) if ctx.is_partial else []

    def on_epoch_end(self, ctx: Context) -> None:
        if not ctx.is_main:
            return
        row = ctx.history[-1]
        lines = []
        has_new_columns = not set(columns([row])) <= set(self._names)
        if has_new_columns:
            self._names = columns([dict.fromkeys(self._names), row])
            header = {name: cell("", name) + " " for name in self._names}
            lines.append(_table_line(header))

        best_so_far = self._best.broken_by(row)
        cells = {}
        for name in self._names:
            mark = "*" if name in best_so_far else " "
            cells[name] = cell(name, row.get(name)) + mark
        lines.append(_table_line(cells))
        self._write("\n".join(lines))

    def _write(self, text: str) -> None:
        print(text, flush=True)


def _table_line(cells: dict[str, str]) -> str:
    """Align the texts of a row, each of which ends in a star or a space, under their names."""
    aligned = []
    for name, text in cells.items():
        width = len(name) if name == "epoch" else max(len(name), _MIN_WIDTH)
        aligned.append(text.rjust(width + 1))
    return " ".join(aligned).rstrip()


class EpochTableWithBar(EpochTable):
    """Keeps one bar for the whole fit under the table, so that the time left is the fit's."""

    def on_train_begin(self, ctx: Context) -> None:
        super().on_train_begin(ctx)
        total_steps = None
        if ctx.steps_per_epoch is not None:
            total_steps = ctx.steps_per_epoch * max(ctx.last_epoch - ctx.epoch, 0)
        # A text bar on the table's stream looks the same in a terminal and in a notebook.
        self._bar = import_extra("tqdm", "progress").tqdm(
            total=total_steps,
            unit="step",
            file=sys.stdout,
            dynamic_ncols=True,
            leave=not ctx.is_partial,
            disable=not ctx.is_main,
        )

    def on_epoch_begin(self, ctx: Context) -> None:
        self._steps_before = self._bar.n
        self._bar.set_description(f"epoch {ctx.epoch}/{ctx.last_epoch}", refresh=False)

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        if ctx.accumulating:
            return
        was_redrawn = self._bar.update()
        if was_redrawn:  # reading the loss waits for the device, so it is not read at every step
            means, _ = ctx.batch_means(batch, output)
            self._bar.set_postfix_str(f"loss={cell('loss', means['loss'])}")

    def on_epoch_end(self, ctx: Context) -> None:
        # A stream's length shows only at its end, and a dataset may grow.
        steps_in_epoch = self._bar.n - self._steps_before
        self._bar.total = self._bar.n + steps_in_epoch * (ctx.last_epoch - ctx.epoch)
        loss = ctx.history[-1]["train_loss"]
        self._bar.set_postfix_str(f"loss={cell('loss', loss)}", refresh=False)
        super().on_epoch_end(ctx)

    def on_train_end(self, ctx: Context) -> None:
        self._bar.close()

    def _write(self, text: str) -> None:
        self._bar.write(text, file=sys.stdout)
