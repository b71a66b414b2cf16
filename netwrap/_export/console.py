"""Keeping the exporters' remarks from the console, while other threads go on writing to it."""

import contextlib
import logging
import threading
from collections.abc import Iterator

from netwrap._utils.errors import ignoring_warnings

_EXPORTERS = ("torch", "onnx", "onnx_ir", "onnxscript")  # the roots of their loggers' names


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop this thread's warnings, and what the exporters log in it."""
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        is_exporters = record.name.partition(".")[0] in _EXPORTERS
        return not (is_exporters and threading.get_ident() == thread)

    with contextlib.ExitStack() as stack, ignoring_warnings():
        # A logger's own filter would miss its children, which the exporters import as they go.
        for handler in _handlers():
            handler.addFilter(is_kept)
            stack.callback(handler.removeFilter, is_kept)
        yield


def _handlers() -> set[logging.Handler]:
    """Find the handlers that the exporters' records can reach."""
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    if logging.lastResort is not None:
        handlers.add(logging.lastResort)
    return handlers
