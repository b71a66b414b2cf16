"""Two one-thread workers against one. Run as a module, this file is the worker."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch.distributed as dist

from benchmarks.estimators import netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.stopwatch import Stopwatch
from benchmarks.tasks import mnist_cnn_task

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def launch(n_workers, task, seed, watch):
    """Take the main worker's own measurements, which leave out process start-up."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={n_workers}"),
            *(f"--master-addr={LOOPBACK}", f"--master-port={free_port()}"),
            *("-m", __name__, str(seed), str(path)),
        ]
        subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": interface}, check=True)
        watch.seconds, watch.peak_bytes, score = json.loads(path.read_text())
    return score


def work(seed, path):
    dist.init_process_group("gloo")
    # The lone worker trains without DDP, so the baseline pays none of its overhead.
    build = partial(netwrap_net, seed=seed, distributed=dist.get_world_size() > 1)
    task = mnist_cnn_task()
    short = task.shortened()
    build(short).fit(short.X, short.y)
    net = build(task)
    dist.barrier()
    with Stopwatch() as watch:
        net.fit(task.X, task.y)
    if dist.get_rank() == 0:
        path.write_text(json.dumps([watch.seconds, watch.peak_bytes, task.accuracy(net.module_)]))
    dist.barrier()
    dist.destroy_process_group()


def workloads():
    yield Workload(
        "Data-parallel training: 1,280 MNIST digits, CNN, 1 epoch (memory per worker)",
        None,
        {"one worker": partial(launch, 1), "two workers": partial(launch, 2)},
        [Target("two workers", "one worker", 1.5)],
        warm_up=False,  # Each process warms itself up.
        repeats=2,
    )


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
