"""TensorBoard's event files, under names that sort in the order of their writing."""

import time
import uuid
from collections.abc import Mapping
from typing import Any


class EventFile:
    """A new event file in `folder`, which may be an address.

    TensorBoard reads a folder's files in the order of their names, and a point replaces those of
    later steps that it has read before. `SummaryWriter` tells the files of one second apart by a
    plain counter, so its tenth sorts before its ninth.
    """

    def __init__(self, folder: str) -> None:
        from tensorboard.compat import tf
        from tensorboard.summary.writer.record_writer import RecordWriter

        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{uuid.uuid4().hex[:8]}"
        tf.io.gfile.makedirs(folder)
        self._writer = RecordWriter(tf.io.gfile.GFile(f"{folder}/{name}", "wb"))
        self._write(file_version="brain.Event:2")

    def discard_from(self, step: int) -> None:
        """Hide the points of earlier files from `step` on."""
        self._write(step=step, session_log={"status": "START"})

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Write one point for each curve."""
        values = [{"tag": name, "simple_value": float(value)} for name, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
