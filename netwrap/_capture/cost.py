"""Whether compiling a replayed step would pay. Its work is counted, so that seeded fits repeat.

Compiling saves the time between kernels. Large kernels it runs no faster, and some more slowly.
The constants are rough fits to `benchmarks/architectures.py`; only their ratios matter.
"""

import math

import torch

from netwrap._capture.tape import Operation, Tape, is_view, refs_in

_SECONDS_TO_START = 15.0  # of the compiler
_SECONDS_TO_COMPILE_A_KERNEL = 0.1
_SECONDS_SAVED_BY_KERNEL = 3e-6  # in each step
_MOST_KERNELS = 1000  # beyond, compiling takes longer than in proportion
_LARGEST_MEAN_KERNEL = 25_000  # elements that it reads and writes
# torch's LSTM is one kernel each way, but is compiled as about so many for each time step.
_KERNELS_BY_LSTM_STEP = 6
_LSTM = ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward")


def steps_to_repay_compiling(tape: Tape) -> float:
    """Estimate after how many steps the time that they save equals the wait; it may be never."""
    operations = [each for each in tape.operations if not is_view(each.kernel)]
    n_kernels = sum(_count_kernels(each, tape) for each in operations)
    n_elements = sum(_count_elements(each, tape) for each in operations)
    if n_kernels > _MOST_KERNELS or n_elements > _LARGEST_MEAN_KERNEL * n_kernels:
        return math.inf
    wait = _SECONDS_TO_START + _SECONDS_TO_COMPILE_A_KERNEL * n_kernels
    return wait / (_SECONDS_SAVED_BY_KERNEL * n_kernels)


def _count_kernels(operation: Operation, tape: Tape) -> int:
    if operation.kernel.overloadpacket.__name__ not in _LSTM:
        return 1
    n_time_steps = tape.places[operation.reads()[0]].shape[0]
    return _KERNELS_BY_LSTM_STEP * n_time_steps


def _count_elements(operation: Operation, tape: Tape) -> int:
    places = [tape.places[ref] for ref in (*operation.reads(), *refs_in(operation.result))]
    # By bytes, as a workspace is a tensor of those.
    n_bytes = sum(place.shape.numel() * place.dtype.itemsize for place in places)
    return n_bytes // torch.float32.itemsize
