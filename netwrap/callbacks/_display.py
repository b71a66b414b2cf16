"""What `verbose` shows."""

import sys
from typing import Any

from netwrap._history.rendering import Records, cell, columns
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra

_MIN_WIDTH = 8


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
        row, lines = ctx.history[-1], []
        if set(columns([row])) - set(self._names):
            self._names = columns([dict.fromkeys(self._names), row])
            lines.append(self._line({name: cell("", name) + " " for name in self._names}))
        best = self._best.broken_by(row)
        marks = {name: "*" if name in best else " " for name in self._names}
        lines.append(self._line({k: cell(k, row.get(k)) + mark for k, mark in marks.items()}))
        self._write("\n".join(lines))

    def _line(self, cells: dict[str, str]) -> str:
        widths = {name: max(len(name), 0 if name == "epoch" else _MIN_WIDTH) for name in cells}
        return " ".join(text.rjust(widths[name] + 1) for name, text in cells.items()).rstrip()

    def _write(self, text: str) -> None:
        print(text, flush=True)


class EpochTableWithBar(EpochTable):
    """Keeps one bar for the whole fit under the table, so that the time left is the fit's."""

    def on_train_begin(self, ctx: Context) -> None:
        super().on_train_begin(ctx)
        steps = ctx.steps_per_epoch
        # A text bar on the table's stream looks the same in a terminal and in a notebook.
        self._bar = import_extra("tqdm", "progress").tqdm(
            total=steps and steps * max(ctx.last_epoch - ctx.epoch, 0),
            unit="step",
            file=sys.stdout,
            dynamic_ncols=True,
            leave=not ctx.is_partial,
            disable=not ctx.is_main,
        )

    def on_epoch_begin(self, ctx: Context) -> None:
        self._steps_before = self._bar.n
        self._bar.set_description(f"epoch {ctx.epoch}/{ctx.last_epoch}", refresh=False)

    def on_batch_end(self, ctx: Context, batch: Any, output: dict[str, Any]) -> None:
        # Reading the loss waits for the device, so it is read only when the bar is redrawn.
        if not ctx.accumulating and self._bar.update():
            loss = ctx.batch_means(batch, output)[0]["loss"]
            self._bar.set_postfix_str(f"loss={cell('loss', loss)}")

    def on_epoch_end(self, ctx: Context) -> None:
        # A stream's length shows only now, and a dataset may grow.
        bar, epochs_left = self._bar, ctx.last_epoch - ctx.epoch
        bar.total = bar.n + (bar.n - self._steps_before) * epochs_left
        bar.set_postfix_str(f"loss={cell('loss', ctx.history[-1]['train_loss'])}", refresh=False)
        super().on_epoch_end(ctx)

    def on_train_end(self, ctx: Context) -> None:
        self._bar.close()

    def _write(self, text: str) -> None:
        self._bar.write(text, file=sys.stdout)
