"""What TorchScript computes, which Python's attributes do not show."""

from typing import Any

import torch
from torch import nn


def describe(scripted: Any) -> list[Any]:
    """List the weights and operations of a module or function, without its source's lines.

    The graph's own text would not do: it names the file, and numbers classes in the order in
    which the process compiled them.
    """
    described: list[Any] = []
    if isinstance(scripted, nn.Module):
        described += [*scripted.named_parameters(), *scripted.named_buffers()]
        if not hasattr(scripted, "graph"):  # a container, without `forward`
            return [*described, *scripted.children()]
    graph = scripted.inlined_graph
    numbers: dict[int, int] = {}  # of the graph's values, in the order of their first mention
    modules: dict[int, nn.Module] = {}
    if isinstance(scripted, nn.Module):
        modules[next(graph.inputs()).unique()] = scripted

    def numbered(values: Any) -> list[int]:
        return [numbers.setdefault(value.unique(), len(numbers)) for value in values]

    def walk(block: Any) -> None:
        described.append(numbered(block.inputs()))
        for node in block.nodes():
            described.extend([node.kind(), numbered(node.inputs()), numbered(node.outputs())])
            if node.kind() == "prim::Constant":
                described.append(node.output().toIValue())
            elif node.kind() == "prim::GetAttr" and node.s("name") != "training":
                attribute = getattr(modules.get(node.input().unique()), node.s("name"), None)
                if isinstance(attribute, torch.jit.ScriptModule):
                    modules[node.output().unique()] = attribute
                else:
                    described.append(attribute)
            for inner in node.blocks():
                walk(inner)
        described.append(numbered(block.outputs()))

    walk(graph)
    return described
