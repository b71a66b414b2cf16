"""A simulated "cuda" or "mps" device on a CPU build of torch. It needs g++, and builds once.

    SIMULATED_DEVICE=cuda python -m pytest -p tests.simulated_device -m cuda

Tensors have the device's real dispatch key, but are kept in host memory and run the CPU's kernels.
So `.numpy()` raises, mixed devices raise, autocast uses the device's own lists, generators are per
device, "mps" refuses float64, and `waits()` counts the host's waits. It is written for torch 2.13.

On "cuda", a bad index or class label is a device assert: all later use of the device raises, and
the test fails even if the error was caught, unless it calls `reset()`. `index_add` adds in no fixed
order, and dropout has masks of its own. As under cuDNN, a recurrent layer has no backward pass in
eval mode, and warns unless its weights lie in one block.

Not simulated: asynchrony, numerics, missing MPS kernels, the rest of cuDNN, NCCL, Triton and
memory limits.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

SOURCE = Path(__file__).with_suffix(".cpp")
_keep = []


KIND = os.environ.get("SIMULATED_DEVICE")


def _library():
    root = Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha1(SOURCE.read_bytes() + bytes(root)).hexdigest()[:8]
    built = Path(tempfile.gettempdir(), f"simulated_device_{key}.so")
    if not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")  # other processes may build it too
        command = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", SOURCE, "-o", partial]
        command += [f"-I{root}/include", f"-I{root}/include/torch/csrc/api/include"]
        command += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        partial.replace(built)
    return ctypes.CDLL(str(built))


def waits():
    """Count the host's waits for the device so far."""
    return _keep[0].sim_waits()


def has_asserted():
    """Tell whether a kernel has met a bad index. Without a simulated device, none has."""
    return bool(_keep and _keep[0].sim_asserted())


def reset():
    """Make the device usable again after an assert, as only a new process would on hardware."""
    if _keep:
        _keep[0].sim_reset()


def peak_bytes():
    """Return the most memory that the device has held since the last call."""
    return _keep[0].sim_take_peak()


@contextlib.contextmanager
def no_room_for_cublas():
    """Let matrix products fail as they do on a full GPU."""
    _keep[0].sim_room_for_cublas(False)
    try:
        yield
    finally:
        _keep[0].sim_room_for_cublas(True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        result = yield
        assert not has_asserted(), "a bad index reached the GPU, which is of no use from then on"
        return result
    finally:
        reset()


def install(kind):
    if _keep:
        return
    assert "torch" not in sys.modules, "install the device before importing torch"
    _keep.append(lib := _library())
    lib.sim_install(kind == "mps")
    import torch

    module = getattr(torch, kind)
    module.is_available, module.device_count = (lambda: True), (lambda: 1)
    module._lazy_init = module.synchronize = lambda *a, **k: None
    default = torch.Generator(kind)
    torch.__config__.show = str  # PyTorch Geometric asks, and there is no CUDA version to tell
    lib.sim_use_generator(ctypes.c_void_p(default._cdata))
    module.get_rng_state = lambda device=None: default.get_state()
    module.set_rng_state = lambda new, device=None: default.set_state(new)
    module.manual_seed = module.manual_seed_all = lambda seed: default.manual_seed(seed)
    if kind == "cuda":
        module.current_device = lambda: 0
        module.get_device_name = lambda device=None: "simulated"
        module.mem_get_info = lambda device=None: (2**33, 2**33)
        module.is_current_stream_capturing = lambda: False
        module.is_bf16_supported = lambda *a, **k: True
        module._exchange_device = module._maybe_exchange_device = lambda index: 0
        module.set_sync_debug_mode = lambda mode: lib.sim_strict(mode in ("error", 2))
    else:
        torch.backends.mps.is_available = lambda: True
        torch.backends.mps.is_macos_or_newer = lambda *a: True
    clone = torch.UntypedStorage.clone  # its constructor knows only the devices of this build

    def clone_storage(storage):
        if storage.device.type != kind:
            return clone(storage)
        return (
            torch.empty(0, dtype=torch.uint8, device=kind).set_(storage).clone().untyped_storage()
        )

    torch.UntypedStorage.clone = clone_storage
    warnings.filterwarnings("ignore", "An output with one or more elements was resized")
    _keep.append(ops := torch.library.Library("aten", "IMPL"))

    def dropout(x, p, train):
        # The fused kernel does not draw what `bernoulli_` does.
        mask = x.detach().clone().uniform_() >= p
        return x * mask / (1 - p), mask

    def gru(x, h, state, x_bias=None, h_bias=None):
        x, h = (x, h) if x_bias is None else (x + x_bias, h + h_bias)
        (xr, xz, xn), (hr, hz, hn) = x.chunk(3, 1), h.chunk(3, 1)
        new = (xn + (xr + hr).sigmoid() * hn).tanh()
        return new + (xz + hz).sigmoid() * (state - new), x

    def lstm(x, h, cell, x_bias=None, h_bias=None):
        i, f, g, o = (x + h if x_bias is None else x + h + x_bias + h_bias).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell, x

    def batch_norm(x, weight, bias, mean, variance, *options):
        import torch  # not from the closure, which a replay's guard would take for the user's

        # The fallback writes back only what a schema declares to change, as this one does.
        statistics = () if mean is None else (mean, variance)
        return torch.ops.aten._native_batch_norm_legit(x, weight, bias, *statistics, *options)

    ops.impl("native_batch_norm", batch_norm, kind.upper())
    ops.impl("native_dropout", dropout, kind.upper())
    ops.impl("_thnn_fused_gru_cell", gru, f"Autograd{kind.upper()}")
    ops.impl("_thnn_fused_lstm_cell", lstm, f"Autograd{kind.upper()}")
    if kind == "cuda":
        _install_cudnn_rules(torch, ops)


def _install_cudnn_rules(torch, ops):
    def flatten_parameters(layer):
        weights = layer._flat_weights
        if all(torch.is_tensor(weight) and weight.is_cuda for weight in weights):
            block = torch.cat([weight.detach().flatten() for weight in weights])
            for weight, part in zip(
                weights, block.split([w.numel() for w in weights]), strict=True
            ):
                weight.data = part.view_as(weight)

    def refuse(gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")

    def recurrent(operator):
        names = [argument.name for argument in operator._schema.arguments]

        def run(*args):
            results = operator._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args)
            if not torch.backends.cudnn.enabled:
                return results
            if len({w.untyped_storage().data_ptr() for w in args[names.index("params")]}) > 1:
                message = "RNN module weights are not part of single contiguous chunk of memory."
                warnings.warn(message, stacklevel=1)
            for result in results:
                if result.requires_grad and not args[names.index("train")]:
                    result.register_hook(refuse)
            return results

        return run

    torch.nn.RNNBase.flatten_parameters = flatten_parameters
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload in ("input", "data"):
            operator = getattr(getattr(torch.ops.aten, name), overload)
            ops.impl(f"{name}.{overload}", recurrent(operator), "AutogradCUDA")


if KIND:
    install(KIND)
