"""What the bytecode of Python or TorchScript does, apart from how its source is laid out.

Python compiles the same statements otherwise when they are spread over other lines: it keeps
`NOP`s for the debugger, joins and reorders instructions of one line, shortens jumps and repeats
exits. So code is described as a graph of single steps, in which those that go on alike are one.
"""

import dis
import itertools
import types
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

_IDLE = {"NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME"}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_EXITS = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_BRANCHES = {*dis.hasjrel, *dis.hasjabs}
_JOINED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_MOVES = {"SWAP", "STORE_FAST", "POP_TOP"}  # of values on the stack, or off it
_VARIANTS = ("_BORROW", "_CHECK", "_FORWARD", "_BACKWARD")  # of an instruction that does the same
_OF_THE_SOURCE = ("__doc__", "__firstlineno__")  # which the body of a class stores


@dataclass(eq=False)
class _Step:
    name: str
    argument: Any = None
    # The next step, the target of a branch, and the handler of an exception, where there is one.
    successors: dict[str, "_Step"] = field(default_factory=dict)


def describe(code: types.CodeType) -> list[object]:
    """List the steps of `code`, each with the numbers of those that can follow it."""
    steps = _reachable(_first_step(code))
    groups = _group_alike(steps)
    one_of_each = {groups[step]: step for step in steps}
    order = [groups[steps[0]]]
    numbers = {order[0]: 0}
    described: list[object] = [code.co_varnames]
    for group in order:  # grows
        step = one_of_each[group]
        described += [step.name, step.argument]
        for way, successor in step.successors.items():
            if groups[successor] not in numbers:
                numbers[groups[successor]] = len(order)
                order.append(groups[successor])
            described += [way, numbers[groups[successor]]]
    return described


def _first_step(code: types.CodeType) -> _Step:
    """Link the instructions by the ways in which one leads to another."""
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    steps = {each.offset: _single_steps(each, code) for each in instructions}
    for instruction, following in itertools.pairwise(instructions):
        if instruction.opname not in _JUMPS | _EXITS:
            steps[instruction.offset][-1].successors["next"] = steps[following.offset][0]
    for instruction in instructions:
        its_steps = steps[instruction.offset]
        for step, following_step in itertools.pairwise(its_steps):
            step.successors["next"] = following_step
        if instruction.opcode in _BRANCHES:
            way = "next" if instruction.opname in _JUMPS else "branch"
            its_steps[-1].successors[way] = steps[instruction.argval][0]
    for entry in vars(bytecode)["exception_entries"]:
        for offset in range(entry.start, entry.end):
            for step in steps.get(offset, ()):
                if step.name not in _MOVES:  # these cannot fail
                    step.successors["handler"] = steps[entry.target][0]
    return steps[0][0]


def _single_steps(instruction: dis.Instruction, code: types.CodeType) -> list[_Step]:
    name = instruction.opname
    if name in _IDLE | _JUMPS:
        return [_Step("NOP")]
    for variant in _VARIANTS:
        name = name.replace(variant, "")
    if name in _JOINED:
        return [_Step(*pair) for pair in zip(_JOINED[name], instruction.argval, strict=True)]
    if instruction.opcode in _BRANCHES:
        return [_Step(name)]
    if name == "LOAD_SMALL_INT":
        return [_Step("LOAD_CONST", instruction.argval)]
    if instruction.opcode in dis.hasconst and instruction.arg is not None:
        constant = code.co_consts[instruction.arg]
        if name == "RETURN_CONST":
            return [_Step("LOAD_CONST", constant), _Step("RETURN_VALUE")]
        return [_Step(name, constant)]
    return [_Step(name, instruction.argval)]


def _reachable(first: _Step) -> list[_Step]:
    """List the steps that do something, and link them past those that do not."""
    steps: list[_Step] = []
    replacements: dict[_Step, _Step] = {}

    def visit(step: _Step) -> _Step:
        step = _acting(step)
        if step not in replacements:
            _shorten_branch(step)
            replacements[step] = _joining_moves(step)
            steps.append(replacements[step])
        return replacements[step]

    visit(first)
    links = {}
    for step in steps:  # grows
        links[step] = {way: visit(successor) for way, successor in step.successors.items()}
    for step in steps:
        step.successors = links[step]
    return steps


def _acting(step: _Step) -> _Step:
    """Return the first step from here on that does something."""
    passed = set()
    while step not in passed and "next" in step.successors:  # `while True: pass` has none
        passed.add(step)
        following = step.successors["next"]
        if step.name == "NOP":
            step = following
        elif following.name == "STORE_NAME" and following.argument in _OF_THE_SOURCE:
            step = following.successors["next"]
        else:
            break
    return step


def _joining_moves(step: _Step) -> _Step:
    """Return one step for a run of swaps and stores, whose order may differ to one effect."""
    stack: dict[int, int] = {}  # where each value now is, and where it was; 0 was the top
    stored: dict[str, int] = {}
    top = 0
    move = step
    passed = set()
    while move.name in _MOVES and move not in passed:
        passed.add(move)
        value = stack.pop(top, top)
        if move.name == "SWAP":
            other = top + move.argument - 1
            stack[top] = stack.get(other, other)
            stack[other] = value
        else:
            top += 1
        if move.name == "STORE_FAST":
            stored[move.argument] = value
        move = _acting(move.successors["next"])
    if not passed:
        return step
    moved = sorted((now, before) for now, before in stack.items() if now != before)
    return _Step("MOVE", (top, sorted(stored.items()), moved), {"next": move})


def _shorten_branch(step: _Step) -> None:
    """Skip a second test of the same value in `a and b or c`, as Python 3.11 does in one line."""
    while step.name.endswith("_OR_POP"):
        target = _acting(step.successors["branch"])
        truth = "TRUE" if "TRUE" in step.name else "FALSE"
        if target.name in (f"JUMP_IF_{truth}_OR_POP", f"POP_JUMP_IF_{truth}"):
            step.name = target.name
            step.successors["branch"] = target.successors["branch"]
        elif target.name.endswith(("_OR_POP", "_IF_TRUE", "_IF_FALSE")):
            step.name = f"POP_JUMP_IF_{truth}"
            step.successors["branch"] = target.successors["next"]
        else:
            return


def _group_alike(steps: list[_Step]) -> dict[_Step, int]:
    """Give the same number to steps that do the same, and are followed by the same for ever."""
    groups = _numbered({step: (step.name, _identity(step.argument)) for step in steps})
    while True:
        labels = {}
        for step in steps:
            following = [(way, groups[successor]) for way, successor in step.successors.items()]
            labels[step] = (groups[step], *following)
        refined = _numbered(labels)
        if refined == groups:
            return groups
        groups = refined


def _identity(argument: object) -> Hashable:
    """Tell arguments apart that compare equal, as 1 and 1.0 do."""
    return id(argument) if isinstance(argument, types.CodeType) else repr(argument)


def _numbered(labels: Mapping[_Step, Hashable]) -> dict[_Step, int]:
    numbers: dict[Hashable, int] = {}
    return {step: numbers.setdefault(label, len(numbers)) for step, label in labels.items()}


def describe_scripted(scripted: Any) -> list[object]:
    """List the weights and operations of a TorchScript module or function.

    The graph's text would not do: it names the source file and its lines, and numbers classes in
    the order in which the process compiled them.
    """
    reader = _GraphReader()
    if isinstance(scripted, nn.Module):
        reader.described += [*scripted.named_parameters(), *scripted.named_buffers()]
        if not hasattr(scripted, "graph"):  # a container, without `forward`
            return [*reader.described, *scripted.children()]
    graph = scripted.inlined_graph
    if isinstance(scripted, nn.Module):
        reader.modules[next(graph.inputs()).unique()] = scripted  # the first input is `self`
    reader.read_block(graph)
    return reader.described


class _GraphReader:
    """Walks a TorchScript graph, whose nodes and blocks have no public types."""

    def __init__(self) -> None:
        self.described: list[object] = []
        self.numbers: dict[int, int] = {}  # of the graph's values, in the order of first mention
        self.modules: dict[int, nn.Module] = {}  # the values that stand for one

    def read_block(self, block: Any) -> None:
        self.described.append(self._numbered(block.inputs()))
        for node in block.nodes():
            self.described.append(node.kind())
            self.described.append(self._numbered(node.inputs()))
            self.described.append(self._numbered(node.outputs()))
            if node.kind() == "prim::Constant":
                self.described.append(node.output().toIValue())
            elif node.kind() == "prim::GetAttr" and node.s("name") != "training":
                self._read_attribute(node)
            for inner in node.blocks():
                self.read_block(inner)
        self.described.append(self._numbered(block.outputs()))

    def _read_attribute(self, node: Any) -> None:
        module = self.modules.get(node.input().unique())
        attribute = getattr(module, node.s("name"), None)
        if isinstance(attribute, torch.jit.ScriptModule):
            self.modules[node.output().unique()] = attribute
        else:
            self.described.append(attribute)

    def _numbered(self, values: Iterable[Any]) -> list[int]:
        return [self.numbers.setdefault(value.unique(), len(self.numbers)) for value in values]
