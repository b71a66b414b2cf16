"""A graph as the bytes of an ONNX or `.pt2` file, and those bytes as a function again.

Each format first rewrites the graph, so that the file behaves elsewhere as the module does here.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, map_arg

from netwrap._model.inference import call
from netwrap._utils.errors import import_extra
from netwrap._utils.nested import leaves, map_tensors
from netwrap._utils.types import Nested

aten = torch.ops.aten

_LOG_FATAL_ONLY = 4  # onnxruntime's level; it would also print each error that it raises
_PAST_THE_END = 2**31 - 1  # fits every type of index

# The operators that refuse a negative index in torch, with the position of that argument.
_INDEX_ARGUMENT = {
    aten.embedding.default: 1,
    aten.embedding_bag.default: 1,
    aten.embedding_bag.padding_idx: 1,
    aten.index_select.default: 2,
    aten.gather.default: 2,
}

Run = Callable[[Nested], list[torch.Tensor]]  # from the module's input to the leaves of its output


class Serialized(NamedTuple):
    """The bytes of a file, and a function that runs these very bytes."""

    content: bytes
    run: Run


# ONNX


def as_onnx(program: ExportedProgram, metadata: Mapping[str, Any]) -> Serialized:
    """Convert to ONNX, and open the result in onnxruntime."""
    ir = import_extra("onnxscript", "onnx").ir
    input_names = metadata["inputs"]
    _refuse_negative_indices(program)
    converted = torch.onnx.export(
        program, input_names=input_names, output_names=metadata["outputs"], verbose=False
    )
    assert converted is not None

    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        if value.shape:
            # The exporter leaves a size that was found to be fixed as a name, such as "3".
            _, *sizes = map(str, value.shape)
            value.shape = ir.Shape(["rows", *(int(n) if n.isdigit() else n for n in sizes)])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # paths and lines of the user's source
    converted.model.metadata_props["netwrap"] = json.dumps(metadata, default=str)
    content = converted.model_proto.SerializeToString()

    session = open_session(content)

    def run(X: Nested) -> list[torch.Tensor]:
        feed = {name: x.numpy() for name, x in zip(input_names, leaves(X), strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return Serialized(content, run)


def open_session(content: bytes) -> Any:
    """Open an ONNX file's bytes in onnxruntime."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def _refuse_negative_indices(program: ExportedProgram) -> None:
    """Push negative indices past the end: ONNX refuses those, but counts -1 from the back."""
    for module in _graph_modules(program):
        for node in list(module.graph.nodes):
            if node.target in _INDEX_ARGUMENT:
                position = _INDEX_ARGUMENT[node.target]
                node.update_arg(position, _never_negative(node, node.args[position]))
            elif node.target is aten.one_hot.default and len(node.args) == 2:
                indices, n_classes = node.args
                node.update_arg(0, _checked_below(node, indices, n_classes))
        module.recompile()


def _never_negative(user: Node, indices: Argument) -> Node:
    is_negative = _insert(user, aten.lt.Scalar, indices, 0)
    return _insert(user, aten.masked_fill.Scalar, indices, is_negative, _PAST_THE_END)


def _checked_below(user: Node, indices: Argument, size: Argument) -> Node:
    """Check indices by a lookup in a table of zeros. ONNX has no assertions."""
    table = _insert(user, aten.new_zeros.default, indices, [size, 1])
    looked_up = _insert(user, aten.embedding.default, table, _never_negative(user, indices))
    zeros = _insert(user, aten.squeeze.dim, looked_up, -1)
    return _insert(user, aten.add.Tensor, indices, zeros)  # an unused lookup would be dropped


# .pt2


def as_pt2(program: ExportedProgram, metadata: Mapping[str, object]) -> Serialized:
    """Save the program, and load it again."""
    _follow_input_device(program)
    _drop_source(program)
    # torch stores the example, which holds the user's rows.
    program.example_inputs = map_tensors(torch.zeros_like, program.example_inputs)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={"netwrap": json.dumps(metadata, default=str)})
    file.seek(0)
    loaded = torch.export.load(file).module()

    def run(X: Nested) -> list[torch.Tensor]:
        return leaves(call(loaded, X))

    return Serialized(file.getvalue(), run)


def _drop_source(program: ExportedProgram) -> None:
    """Remove the paths and lines of source code that torch notes on each node."""
    for module in _graph_modules(program):
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)


def _follow_input_device(program: ExportedProgram) -> None:
    """Put tensors where the input is. Tracing has turned each `x.device` into the CPU."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    for module in _graph_modules(program):
        placeholders = module.graph.find_nodes(op="placeholder")
        tensors = [node for node in placeholders if torch.is_tensor(node.meta.get("val"))]
        if not tensors:
            continue
        anchor = tensors[-1]  # the inputs come after the weights and the constants
        for node in list(module.graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:  # would insist on the CPU
                module.graph.erase_node(node)
            elif node.target is aten.to.device:
                tensor, _, *options = node.args
                node.target = aten.to.dtype
                node.args = (tensor, *options)
            elif "device" in node.kwargs and _starts_from_tensor(node):  # such as `ones_like`
                node.update_kwarg("device", None)
            elif "device" in node.kwargs:  # such as `arange`
                _move_next_to(node, anchor, before=node.next)
            elif module is program.graph_module and node.name in constants:
                # `Module.to` does not move a constant.
                _move_next_to(node, anchor, before=placeholders[-1].next)
        module.recompile()


def _starts_from_tensor(node: Node) -> bool:
    return any(torch.is_tensor(each.meta.get("val")) for each in node.all_input_nodes)


def _move_next_to(tensor: Node, anchor: Node, before: Node) -> None:
    """Give the users of `tensor` a copy on the device of `anchor`."""
    # A graph cannot read a device, so `type_as` takes it from an empty tensor.
    example = _insert(before, aten.new_empty.default, anchor, [0], dtype=tensor.meta["val"].dtype)
    moved = _insert(before, aten.type_as.default, tensor, example)
    tensor.replace_all_uses_with(moved, delete_user_cb=lambda user: user is not moved)


# Editing a graph


def _insert(
    before: Node, operator: Callable[..., object], *args: Argument, **kwargs: Argument
) -> Node:
    """Add a call to a graph, with the shape and type of its result, which the exporters need."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, args, kwargs)
    examples = map_arg(args, lambda each: each.meta["val"])
    node.meta["val"] = operator(*examples, **kwargs)
    return node


def _graph_modules(program: ExportedProgram) -> Iterator[GraphModule]:
    """Yield the main graph, and those of branches and loops."""
    return (each for each in program.graph_module.modules() if isinstance(each, GraphModule))
