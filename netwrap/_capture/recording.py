"""A recorded step, with what it takes to run it again on another batch."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from netwrap._capture.call import Call, are_same
from netwrap._capture.compiled_update import CompiledUpdate
from netwrap._capture.guard import PLAIN, Guard
from netwrap._capture.tape import Program, Ref
from netwrap._data.batch import Batch
from netwrap._model.means import Output
from netwrap._model.optimizer_rules import GradientStep
from netwrap._utils.nested import leaves, map_leaves
from netwrap._utils.types import Nested

if TYPE_CHECKING:
    from netwrap._capture.recorder import CheckingRecorder


class Recording:
    """Ties a tape's inputs to a call and to the model. `problem` says why it cannot be run again.

    An input is one of three: a tensor of the call, which the next call replaces; a constant, made
    from a Python value; or state, such as a weight, which stays the same tensor.
    """

    program: Program  # from the back end; it keeps autograd out by itself

    def __init__(
        self, recorder: "CheckingRecorder", call: Call, output: Output, parameters: list[Tensor]
    ) -> None:
        self.tape = recorder.tape
        self.parameters = parameters
        self.trained = [parameter for parameter in parameters if parameter.grad is not None]
        self.update: CompiledUpdate | None = None  # if the program also updates the weights
        self.steps_left = math.inf  # before it must be verified again

        self.tape.gradients = [(recorder.refer(p), recorder.refer(p.grad)) for p in self.trained]
        self.template = {
            name: map_leaves(lambda leaf: self._add_output(recorder, leaf), value)
            for name, value in output.items()
        }
        if _leaves_other_gradients(recorder, parameters):
            recorder.reject("the step leaves a gradient on a tensor that its optimizer lacks")
        self.problem = recorder.problem

        self.from_call: dict[int, int] = {}  # an input's position among the call's tensors
        self._inputs: list[Tensor] = []
        self._state: list[Tensor] = []
        for index, tensor in enumerate(recorder.inputs):
            if id(tensor) in call.positions:
                self.from_call[index] = call.positions[id(tensor)]
                tensor = tensor.new_empty(0)  # a placeholder, which keeps no batch alive
            elif index not in recorder.constants:
                self._state.append(tensor)
            self._inputs.append(tensor)
        self._python_values = repr((recorder.constants, self.template))
        self._memory = _memory_of(self._state)

    def state_has_moved(self) -> bool:
        """Tell whether someone has assigned to the `.data` of a weight or a buffer."""
        return _memory_of(self._state) != self._memory

    def fixed_inputs(self) -> dict[Ref, Tensor]:
        """Return the inputs that are the same tensors in every run, until their state moves."""
        return {
            Ref(True, index): tensor
            for index, tensor in enumerate(self._inputs)
            if index not in self.from_call
        }

    def problem_under(self, guard: Guard, call: Call) -> str | None:
        """Say why `guard` would not notice all that could make the tape wrong, if it would not."""
        if guard.problem:
            return guard.problem
        if torch.is_autocast_enabled(self.parameters[0].device.type):
            return "fit runs inside torch.autocast; set precision='bf16-mixed' instead"
        if any(isinstance(leaf, PackedSequence) for leaf in leaves(call.batch)):
            return "the steps over a packed sequence depend on its lengths"
        if any(tensor.requires_grad for tensor in call.tensors):
            return "gradients flow into a tensor that was computed outside the loss"
        if any(id(tensor) not in guard.tensors for tensor in self._state):
            return "the loss reads a tensor that it replaces, or that cannot be located"
        if call.positions.keys() & guard.tensors.keys():
            return "a tensor that is passed to the loss is also kept in the model"
        memory = [tensor.untyped_storage().data_ptr() for tensor in self._state if tensor.numel()]
        if len(set(memory)) < len(memory):
            return "some of the model's tensors share their memory"
        return None

    def repeats(self, other: "Recording") -> bool:
        """Tell whether two recordings did the same, to the same tensors."""
        return (
            self._python_values == other._python_values
            and self.from_call == other.from_call
            and are_same(self._state, other._state)
            and self.tape == other.tape
        )

    def inputs(self, call: Call) -> list[Tensor]:
        """List the program's arguments: those of the tape, and then those of the update."""
        inputs = self._inputs.copy()
        for index, position in self.from_call.items():
            inputs[index] = call.tensors[position]
        if self.update is not None:
            inputs += self.update.inputs
        return inputs

    def static_inputs(self, call: Call) -> list[int]:
        """List the positions of the arguments that stay at their addresses throughout a fit.

        torch records another CUDA graph whenever one of them moves. Constants and hyperparameters
        are made anew for each recording, so they are not among them.
        """
        state = set(map(id, self._state))
        if self.update is not None:
            state.update(map(id, self.update.state))
        return [index for index, tensor in enumerate(self.inputs(call)) if id(tensor) in state]

    def run(self, call: Call) -> Output:
        """Run the program, leave the gradients on the parameters, and return the loss's output."""
        results = self.program(self.inputs(call))
        if self.update is not None:  # so that autograd refuses a graph that saved the old weights
            torch.autograd.graph.increment_version(self.trained)
        self.leave_gradients(results)
        return {name: _filled(value, results) for name, value in self.template.items()}

    def leave_gradients(self, results: Sequence[Tensor]) -> None:
        """Put the gradients among a program's results on the parameters."""
        gradients = results[len(self.tape.outputs) :]
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            parameter.grad = gradient

    def _add_output(self, recorder: "CheckingRecorder", leaf: object) -> object:
        if isinstance(leaf, Tensor):
            self.tape.outputs.append(recorder.refer(leaf))
            return _Result(len(self.tape.outputs) - 1)
        if not isinstance(leaf, (*PLAIN, np.generic)):
            recorder.reject(f"the loss returns a {type(leaf).__name__}")
        return leaf


class Run:
    """Whole steps on batches like that of `call`, with no check in between.

    That is right only while no other code runs, and makes a small step a third faster.
    """

    def __init__(
        self,
        recording: Recording,
        guard: Guard,
        call: Call,
        make_update: Callable[[list[Tensor]], GradientStep],
        check_loss: Callable[..., None],
        on_close: Callable[[Batch, int], None],
    ) -> None:
        """`check_loss` may raise. `on_close` gets the first batch, and the number of steps."""
        self.guard = guard  # for whoever lets other code run in between
        self._recording = recording
        self._call = call
        self._check_loss = check_loss
        self._on_close = on_close
        self._n_steps = 0
        self._make_update = make_update
        self._n_rows = call.batch.n_rows
        self._results: list[Tensor] | None = None  # of the last step

    def step(self, batch: Batch) -> Output | None:
        """Return what the history needs of the step; `None` if `batch` needs an ordinary one."""
        recording = self._recording
        if batch.n_rows != self._n_rows or recording.steps_left <= 1:
            return None
        if self._results is None:
            self._prepare()
        fields = (batch.X, batch.y, batch.weight, batch.groups, batch.index)
        has_codes = batch.groups is not None or batch.index is not None
        is_flat = type(batch.X) is type(batch.y) is Tensor and not has_codes
        # The walk over nested data would take a twentieth of a small step.
        tensors: Sequence[Nested] = fields if is_flat else leaves(fields)
        inputs = self._inputs.copy()
        for index, position in recording.from_call.items():
            inputs[index] = tensors[position]
        try:
            results = recording.program(inputs)
        except Exception:
            if recording.update is not None:
                raise
            return None  # the ordinary step raises the error that the user expects
        recording.steps_left -= 1
        self._n_steps += 1
        output = {name: _filled(value, results) for name, value in self._entries}
        self._check_loss(output["loss"], batch=batch, is_updated=self._update is None)
        if self._update is not None:
            self._update(results[len(recording.tape.outputs) :])
        self._results = results
        return output

    def _prepare(self) -> None:
        """Do what only pays once a second step follows."""
        recording = self._recording
        self._inputs = recording.inputs(self._call)
        self._entries = [item for item in recording.template.items() if item[0] != "y_pred"]
        self._update = None if recording.update else self._make_update(recording.trained)

    def close(self) -> None:
        """Leave the last step's gradients on the parameters, as an ordinary step would."""
        if self._results is not None:
            self._recording.leave_gradients(self._results)
            self._on_close(self._call.batch, self._n_steps)


class _Result:
    """Stands for one of the program's results."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"result {self.index}"


def _leaves_other_gradients(recorder: "CheckingRecorder", parameters: list[Tensor]) -> bool:
    """Tell whether the step has left a gradient for the user's code, such as an own optimizer."""
    own = set(map(id, parameters))
    others = [x for x in recorder.inputs if x.is_leaf and id(x) not in own]
    return any(x.grad is not None and recorder.has_seen(x.grad) for x in others)


def _memory_of(tensors: list[Tensor]) -> list[object]:
    """Describe where and how tensors lie. This runs at every step, so its loops are `map`s."""
    return [
        *map(Tensor.data_ptr, tensors),
        *map(Tensor.size, tensors),
        *map(Tensor.stride, tensors),
    ]


def _filled(template: Nested, results: Sequence[Tensor]) -> Nested:
    if isinstance(template, _Result):
        return results[template.index]
    return map_leaves(lambda x: results[x.index] if isinstance(x, _Result) else x, template)
