"""Handing a tape and an update to torch's Inductor, once per process."""

import collections
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from netwrap._capture import passes
from netwrap._capture.compiled_update import Formula
from netwrap._capture.draws import hoist_draws
from netwrap._capture.tape import Kernel, Program, Tape
from netwrap._model.seeds import preserved_generators
from netwrap._utils.errors import ignoring_warnings

aten = torch.ops.aten

_MAX_PROGRAMS = 32  # that a process keeps
_MAX_CAUSE = 300  # characters of the compiler's error that a warning repeats
_SMALL = 2**20  # multiplications up to which a product's bias is added by the next kernel
# A product is spelled out up to this shortest side, and this many multiplications.
_THIN = 4
_TINY = 2**16
_POOLING = (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)
_RANDOM_FROM = getattr(aten.random_, "from")
_INT64 = torch.iinfo(torch.int64)

_programs: collections.OrderedDict[Hashable, Program | str] = collections.OrderedDict()
_lock = threading.Lock()  # torch's compiler keeps global state


class CompilerError(Exception):
    """The compiler has failed. The step still runs uncompiled."""


def program_key(tape: Tape, formula: Formula | None) -> Hashable:
    """Return all that the compiled code depends on."""
    settings = (torch.get_num_threads(), torch.get_default_dtype())
    return repr(tape), formula, settings, torch.are_deterministic_algorithms_enabled()


def program_for(
    key: Hashable,
    tape: Tape,
    formula: Formula | None,
    inputs: Sequence[Tensor],
    static: Sequence[int],
    device: torch.device,
) -> Program:
    """Return the compiled step, which takes the tape's inputs and then the formula's.

    It must run without autograd. A failure is remembered as a program is.
    """
    with _lock:
        if key not in _programs:
            try:
                # The compiler's warnings are remarks on its own insides.
                with preserved_generators(device), torch.no_grad(), ignoring_warnings():
                    _programs[key] = _compile_step(tape, formula, inputs, static)
            except Exception as error:
                first_paragraph = str(error).split("\n\n")[0]
                cause = " ".join(first_paragraph.split())[:_MAX_CAUSE]
                _programs[key] = f"the compiler failed ({type(error).__name__}: {cause})"
        _programs.move_to_end(key)
        if len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
        program = _programs[key]
    if isinstance(program, str):
        raise CompilerError(program)
    return program


def _compile_step(
    tape: Tape, formula: Formula | None, inputs: Sequence[Tensor], static: Sequence[int]
) -> Program:
    before, rest = hoist_draws(tape, len(inputs))
    if not before.operations:
        return compile_function(_whole_step(tape, formula), inputs, static)
    draw = passes.use_python_bindings(before).program()
    compiled = compile_function(_whole_step(rest, formula), [*inputs, *draw([])], static)
    return lambda tensors: compiled([*tensors, *draw([])])


def _whole_step(tape: Tape, formula: Formula | None) -> Program:
    rewritten = passes.replace_kernels(
        passes.drop_idle_views(tape), lambda kernel: functools.partial(_rewritten, kernel)
    )
    forward_backward = rewritten.program()
    if formula is None:
        return forward_backward

    def step(inputs: list[Tensor]) -> list[Tensor]:
        results = forward_backward(inputs)
        outputs = results[: len(tape.outputs)]
        gradients = results[len(tape.outputs) :]
        parameters = [inputs[parameter.number] for parameter, _ in tape.gradients]
        return outputs + formula.apply(parameters, gradients, inputs[len(tape.inputs) :])

    return step


def compile_function(function: Program, inputs: Sequence[Tensor], static: Sequence[int]) -> Program:
    """Trace `function` without running it, and hand the graph to torch's private Inductor.

    The `static` inputs stay at their addresses, so a CUDA graph works on them and not on copies.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch.fx.experimental.proxy_tensor import make_fx

    examples: list[Any] = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in inputs
    ]
    graph = make_fx(lambda *tensors: function(list(tensors)), tracing_mode="fake")(*examples)
    on_cpu = all(x.is_cpu for x in examples)
    arity = _arity(graph)
    options = {
        "fallback_random": True,  # dropout keeps torch's own kernel and random stream
        "layout_optimization": not on_cpu,  # the tape has chosen the layouts
        "pattern_matcher": False,  # it would undo the rewrites
        # Calling the kernels from Python is a fifth of a small step. But in older versions, only
        # the Python wrapper checks the shapes of its inputs.
        "cpp_wrapper": on_cpu and torch.__version__ >= "2.13",  # compares as versions
        "triton.cudagraphs": any(x.is_cuda for x in examples),  # which is mode="reduce-overhead"
    }
    direct = []  # the compiled function itself, if it can be called without torch's wrappers

    # The compiler's own pooling takes two to four times as long as torch's kernels.
    kept = _POOLING if on_cpu else ()
    decompositions = {op: each for op, each in select_decomp_table().items() if op not in kept}

    def compile_inner(inner: Any, *args: Any, **kwargs: Any) -> Any:
        for node in inner.graph.nodes:
            if node.target in kept:
                node.meta["should_fallback"] = True
        # Further inputs or outputs would mean that torch's wrappers have work to do.
        complete = on_cpu and _arity(inner) == arity
        kwargs["static_input_idxs"] = static
        code: Any = compile_fx_inner(inner, *args, **kwargs)
        if complete:
            direct.append(code.current_callable)
        return code

    with config.patch(enable_autograd_cache=False):  # a hit would skip `compile_inner`
        wrapped: Any = compile_fx(graph, examples, compile_inner, options, decompositions)

    def graphed(tensors: list[Tensor]) -> list[Tensor]:
        torch.compiler.cudagraph_mark_step_begin()
        return [result.clone() for result in wrapped(*tensors)]  # the next step overwrites them

    if options["triton.cudagraphs"]:
        return graphed
    return direct[0] if direct else lambda tensors: wrapped(*tensors)


def _arity(module: Any) -> tuple[int, int]:
    """Count the inputs and outputs of a traced graph."""
    graph = module.graph
    return len(graph.find_nodes(op="placeholder")), len(graph.output_node().args[0])


def _rewritten(kernel: Kernel, *args: Any, **kwargs: object) -> object:
    """Run an operation, or an equivalent that compiles better."""
    is_product = kernel in (aten.mm.default, aten.addmm.default) and not kwargs
    if is_product and _is_small(*args[-2:]):
        product = _product(*args[-2:])
        return product + args[0] if kernel is aten.addmm.default else product
    if kernel in _POOLING:
        args = tuple(map(_with_fixed_layout, args))
    if kernel is _RANDOM_FROM and args[1:] == (_INT64.min, None):
        # The compiler cannot spell that overload's name. `randint` adds the same bits to `low`.
        drawn = torch.randint_like(args[0], _INT64.min, _INT64.max)
        return args[0].copy_(drawn ^ _INT64.min)
    return kernel(*_with_checked_indices(kernel, list(args)), **kwargs)


def _with_fixed_layout(x: object) -> object:
    """Keep the compiler from choosing another layout, which it cannot do under `as_strided`."""
    if not isinstance(x, Tensor) or x.storage_offset():
        return x
    return x.as_strided(x.shape, x.stride())


def _is_small(left: Tensor, right: Tensor) -> bool:
    full_precision = left.dtype in (torch.float32, torch.float64)
    return left.is_cpu and full_precision and left.numel() * right.shape[1] <= _SMALL


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Spell out a thin product, as of an output layer, so that it fuses with its neighbours."""
    if min(*left.shape, right.shape[1]) > _THIN or left.numel() * right.shape[1] > _TINY:
        return left @ right
    return (left[:, :, None] * right).sum(1).contiguous()


def _with_checked_indices(kernel: Kernel, args: list[Any]) -> list[Any]:
    """Refuse a label or token out of range, as torch does; compiled code wraps negative ones."""
    is_loss = kernel in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
    is_loss_backward = kernel in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
    is_lookup = kernel is aten.embedding.default
    position = 1  # of the indices among the arguments
    ignored = 0
    if is_loss or is_loss_backward:
        if is_loss_backward:
            position = 2
        scores = args[position - 1]
        size = scores.shape[min(1, scores.ndim - 1)]
        ignored = args[position + 3]
    elif is_lookup:
        size = args[0].shape[0]
    elif kernel is aten.embedding_dense_backward.default:
        size = args[2]
    else:
        return args

    indices = args[position]
    valid = ((indices >= 0) & (indices < size)) | (indices == ignored)
    if is_loss or is_lookup:
        message = f"A class label or an index is outside 0 to {size - 1}."
        aten._assert_async.msg(valid.all(), message)
    # The compiler may put the assertion last, and its own check can end a threaded process.
    return [*args[:position], torch.where(valid, indices, 0), *args[position + 1 :]]
