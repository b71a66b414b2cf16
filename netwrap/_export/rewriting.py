"""Changes to a traced graph, so that a file behaves elsewhere as the module does here."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

aten = torch.ops.aten

_PAST_THE_END = 2**31 - 1  # fits every type of index

# The operators that refuse a negative index in torch, with the position of that argument.
_INDEX_ARGUMENT = {
    aten.embedding.default: 1,
    aten.embedding_bag.default: 1,
    aten.embedding_bag.padding_idx: 1,
    aten.index_select.default: 2,
    aten.gather.default: 2,
}


def keep_row_axes(program: ExportedProgram) -> None:
    """Let `squeeze()` drop the axes that it drops for many rows, also for one."""
    for node in program.graph.find_nodes(op="call_function", target=aten.squeeze.default):
        tensor = node.args[0]
        axes = [axis for axis, size in enumerate(tensor.meta["val"].shape) if str(size) == "1"]
        if axes:
            node.target = aten.squeeze.dims
            node.args = (tensor, axes)
        else:
            node.target = aten.alias.default
    program.graph_module.recompile()


def drop_source(program: ExportedProgram) -> None:
    """Remove the paths and lines of source code that torch notes on each node."""
    for module in _graph_modules(program):
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)


def refuse_negative_indices(program: ExportedProgram) -> None:
    """Push negative indices past the end: ONNX refuses those, but counts -1 from the back."""
    for module in _graph_modules(program):
        for node in list(module.graph.nodes):
            if node.target in _INDEX_ARGUMENT:
                position = _INDEX_ARGUMENT[node.target]
                node.update_arg(position, _never_negative(node, node.args[position]))
            elif node.target is aten.one_hot.default and len(node.args) == 2:
                node.update_arg(0, _within(node, *node.args))
        module.recompile()


def _never_negative(user: Node, indices: Any) -> Node:
    is_negative = _insert(user, aten.lt.Scalar, indices, 0)
    return _insert(user, aten.masked_fill.Scalar, indices, is_negative, _PAST_THE_END)


def _within(user: Node, indices: Any, size: Any) -> Node:
    """Check indices by a lookup in a table of zeros. ONNX has no assertions."""
    table = _insert(user, aten.new_zeros.default, indices, [size, 1])
    zeros = _insert(user, aten.embedding.default, table, _never_negative(user, indices))
    return _insert(user, aten.add.Tensor, indices, _insert(user, aten.squeeze.dim, zeros, -1))


def follow_input_device(program: ExportedProgram) -> None:
    """Put tensors where the input is. Tracing has turned each `x.device` into the CPU."""
    constants = program.graph_signature.inputs_to_lifted_tensor_constants
    for module in _graph_modules(program):
        placeholders = module.graph.find_nodes(op="placeholder")
        tensors = [node for node in placeholders if torch.is_tensor(node.meta.get("val"))]
        if not tensors:
            continue
        anchor = tensors[-1]  # the inputs come after the weights and the constants
        for node in list(module.graph.nodes):
            if node.target is aten._assert_tensor_metadata.default:
                module.graph.erase_node(node)
            elif node.target is aten.to.device:
                tensor, _, *options = node.args
                node.target = aten.to.dtype
                node.args = (tensor, *options)
            elif "device" in node.kwargs and _starts_from_tensor(node):  # such as `ones_like`
                node.update_kwarg("device", None)
            elif "device" in node.kwargs:  # such as `arange`
                _move(node, anchor, before=node.next)
            elif module is program.graph_module and node.name in constants:
                _move(node, anchor, before=placeholders[-1].next)  # `Module.to` leaves these
        module.recompile()


def _starts_from_tensor(node: Node) -> bool:
    return any(torch.is_tensor(each.meta.get("val")) for each in node.all_input_nodes)


def _move(tensor: Node, anchor: Node, before: Node) -> None:
    """Give the users of `tensor` a copy on the device of `anchor`. A graph cannot name that."""
    example = _insert(before, aten.new_empty.default, anchor, [0], dtype=tensor.meta["val"].dtype)
    moved = _insert(before, aten.type_as.default, tensor, example)
    tensor.replace_all_uses_with(moved, delete_user_cb=lambda user: user is not moved)


def _insert(before: Node, operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """Add a call to a graph, with the shape and type of its result, which the exporters need."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, args, kwargs)
    node.meta["val"] = operator(*map_arg(args, lambda each: each.meta["val"]), **kwargs)
    return node


def _graph_modules(program: ExportedProgram) -> Iterator[GraphModule]:
    """Yield the main graph, and those of branches and loops."""
    return (each for each in program.graph_module.modules() if isinstance(each, GraphModule))
