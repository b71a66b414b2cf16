"""Compiling a tape and an update, once per process."""

import collections
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from netwrap._model.seeds import preserved_generators
from netwrap._training.compiled.rewrites import rewritten
from netwrap._training.compiled.tape import Tape
from netwrap._training.compiled.update import Rule
from netwrap._utils.errors import ignoring_warnings

# Takes the inputs of the tape, then of the rule. Returns the tape's outputs, then the gradients.
# It must run without autograd, and may empty the list.
Program = Callable[[list[Tensor]], Sequence[Tensor]]

_MAX_PROGRAMS = 32
_programs: collections.OrderedDict[Any, Program | str] = collections.OrderedDict()
_lock = threading.Lock()  # torch's compiler keeps global state


def program_key(tape: Tape, rule: Rule | None) -> Any:
    """Return all that the compiled code depends on."""
    settings = torch.get_num_threads(), torch.get_default_dtype()
    return repr(tape), rule, settings, torch.are_deterministic_algorithms_enabled()


def program_for(
    key: Any,
    tape: Tape,
    rule: Rule | None,
    inputs: Sequence[Tensor],
    static: Sequence[int],
    device: torch.device,
) -> Program | str:
    """Return the compiled step, or why the compiler failed."""

    def step(tensors: list[Tensor]) -> list[Tensor]:
        results, n = tape.function(lambda op: partial(rewritten, op))(tensors), len(tape.outputs)
        if rule is not None:
            parameters = [tensors[parameter.index] for parameter, _ in tape.gradients]
            results[n:] = rule.apply(parameters, results[n:], tensors[len(tape.inputs) :])
        return results

    with _lock:
        if key not in _programs:
            try:
                # The compiler's warnings are remarks on its own insides.
                with preserved_generators(device), torch.no_grad(), ignoring_warnings():
                    _programs[key] = compile_function(step, inputs, static)
            except Exception as error:  # whatever it is, the step still runs uncompiled
                cause = " ".join(str(error).split("\n\n")[0].split())[:300]
                _programs[key] = f"the compiler failed ({type(error).__name__}: {cause})"
        _programs.move_to_end(key)
        if len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
        return _programs[key]


def compile_function(function: Program, inputs: Sequence[Tensor], static: Sequence[int]) -> Program:
    """Trace `function` without running it, and hand the graph to torch's private Inductor.

    The `static` inputs stay at their addresses, so a CUDA graph works on them and not on copies.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    examples: list[Any] = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs
    ]
    graph = make_fx(lambda *tensors: function(list(tensors)), tracing_mode="fake")(*examples)
    on_cpu, arity = all(x.is_cpu for x in examples), _arity(graph)
    options = {
        "fallback_random": True,  # dropout keeps torch's own kernel and random stream
        "pattern_matcher": False,  # it would undo the rewrites
        # Calling the kernels from Python is a fifth of a small step. But in older versions, only
        # the Python wrapper checks the shapes of its inputs.
        "cpp_wrapper": on_cpu and torch.__version__ >= "2.13",  # compares as versions
        "triton.cudagraphs": any(x.is_cuda for x in examples),  # which is mode="reduce-overhead"
    }
    direct = []

    def compile_inner(inner: Any, *args: Any, **kwargs: Any) -> Any:
        # Further inputs or outputs would mean that torch's wrappers have work to do.
        complete = on_cpu and _arity(inner) == arity
        kwargs["static_input_idxs"] = static
        code: Any = compile_fx_inner(inner, *args, **kwargs)
        if complete:
            direct.append(code.current_callable)
        return code

    with config.patch(enable_autograd_cache=False):  # a hit would skip `compile_inner`
        wrapped: Any = compile_fx(graph, examples, compile_inner, options)

    def graphed(tensors: list[Tensor]) -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return [result.clone() for result in wrapped(*tensors)]  # the next step overwrites them

    if options["triton.cudagraphs"]:
        return graphed
    return direct[0] if direct else lambda tensors: wrapped(*tensors)


def _arity(module: Any) -> tuple[int, int]:
    graph = module.graph
    return len(graph.find_nodes(op="placeholder")), len(graph.output_node().args[0])
