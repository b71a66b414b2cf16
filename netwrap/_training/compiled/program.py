"""Compiling a tape and an update, once per process."""

import collections
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from netwrap._training.compiled.tape import Tape
from netwrap._training.compiled.update import Rule
from netwrap._training.seeds import preserved_generators

# Takes the inputs of the tape, then of the rule. Returns the tape's outputs, then the gradients.
Program = Callable[..., Sequence[Tensor]]

_MAX_PROGRAMS = 32
_programs: collections.OrderedDict[Any, Program | str] = collections.OrderedDict()
_lock = threading.Lock()  # torch's compiler keeps global state


def program_key(tape: Tape, rule: Rule | None) -> Any:
    """Return all that the compiled code depends on."""
    settings = torch.get_num_threads(), torch.get_default_dtype()
    return repr(tape), rule, settings, torch.are_deterministic_algorithms_enabled()


def program_for(
    key: Any, tape: Tape, rule: Rule | None, inputs: Sequence[Tensor], device: torch.device
) -> Program | str:
    """Return the compiled step, or why the compiler failed."""

    def step(*tensors: Tensor) -> list[Tensor]:
        outputs, parameters, gradients = tape.replay(tensors)
        if rule is not None:
            gradients = rule.apply(parameters, gradients, tensors[len(tape.inputs) :])
        return outputs + gradients

    with _lock:
        if key not in _programs:
            try:
                with preserved_generators(device), torch.no_grad(), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # the compiler's remarks on its own insides
                    _programs[key] = compile_function(step, inputs)
            except Exception as error:  # whatever it is, the step still runs uncompiled
                cause = " ".join(str(error).split("\n\n")[0].split())[:300]
                _programs[key] = f"the compiler failed ({type(error).__name__}: {cause})"
        _programs.move_to_end(key)
        if len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
        return _programs[key]


def compile_function(function: Program, inputs: Sequence[Tensor]) -> Program:
    """Trace `function` without running it, and hand the graph to torch's private Inductor."""
    from torch._inductor import compile as inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    examples: list[Any] = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs
    ]
    graph = make_fx(function, tracing_mode="fake")(*examples)
    # With torch's own random kernels, dropout draws what it draws uncompiled.
    # On a CPU, calling the kernels from Python would take a quarter of a small step.
    options = {"fallback_random": True, "cpp_wrapper": all(x.is_cpu for x in examples)}
    program: Program = inductor(graph, examples, options)
    return program
