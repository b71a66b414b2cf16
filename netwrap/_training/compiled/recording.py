"""A recorded step, with what it takes to run it again on another batch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.batch import Batch
from netwrap._training.compiled.call import Call
from netwrap._training.compiled.program import Program, program_key
from netwrap._training.compiled.tape import Recorder
from netwrap._training.compiled.update import Update
from netwrap._training.guard import PLAIN, Guard
from netwrap._utils.nested import leaves, map_leaves


class Recording:
    """Ties a tape's inputs to a call and to the model. `problem` says why it cannot be replayed."""

    program: Program

    def __init__(
        self, recorder: Recorder, call: Call, output: dict[str, Any], parameters: list[Tensor]
    ) -> None:
        self.tape, self.code = recorder.tape, recorder.observer.code
        self.objects = call.objects  # kept alive, as the signature has their identities
        self.parameters = parameters
        self.trained = [parameter for parameter in parameters if parameter.grad is not None]
        self.tape.gradients = [(recorder.refer(p), recorder.refer(p.grad)) for p in self.trained]
        self.problem: str | None = None
        self._template = {
            name: map_leaves(lambda leaf: self._add_output(recorder, leaf), value)
            for name, value in output.items()
        }
        self.problem = recorder.observer.problem or self.problem
        self._inputs: list[Any] = list(recorder.inputs)
        self._from_call = [
            (index, call.positions[id(tensor)])
            for index, tensor in enumerate(recorder.inputs)
            if id(tensor) in call.positions
        ]
        for index, _ in self._from_call:
            self._inputs[index] = None
        self._state = [
            tensor
            for index, tensor in enumerate(self._inputs)
            if tensor is not None and index not in recorder.constants
        ]
        self._values = repr((recorder.constants, self._template))
        self.update: Update | None = None
        self.steps_left = 0  # before it must be recorded again; 0 until two recordings agree

    def protect(self, guard: Guard, call: Call, batch: Batch) -> None:
        """Take the guard, and check that it accounts for every tensor that the tape reads."""
        self.guard = guard
        storages = {tensor.untyped_storage().data_ptr() for tensor in self._state if tensor.numel()}
        if guard.problem:
            self.problem = guard.problem
        elif torch.is_autocast_enabled(self.parameters[0].device.type):
            self.problem = "fit runs inside torch.autocast; set precision='bf16-mixed' instead"
        elif any(isinstance(leaf, PackedSequence) for leaf in leaves(batch)):
            self.problem = "the steps over a packed sequence depend on its lengths"
        elif any(tensor.requires_grad for tensor in call.tensors):
            self.problem = "gradients flow into a tensor that was computed outside the loss"
        elif any(id(tensor) not in guard.tensors for tensor in self._state):
            self.problem = "the loss reads a tensor that it replaces, or that cannot be located"
        elif call.positions.keys() & guard.tensors.keys():
            self.problem = "a tensor that is passed to the loss is also kept in the model"
        elif len(storages) < sum(tensor.numel() > 0 for tensor in self._state):
            self.problem = "some of the model's tensors share their memory"

    def repeats(self, other: "Recording") -> bool:
        """Tell whether two recordings did the same, to the same tensors."""
        return (
            self._values == other._values
            and self._from_call == other._from_call
            and list(map(id, self._state)) == list(map(id, other._state))
            and self.tape == other.tape
        )

    def key(self) -> Any:
        """Return what identifies the program."""
        return program_key(self.tape, self.update.rule if self.update else None)

    def inputs(self, call: Call) -> list[Tensor]:
        """List the program's arguments."""
        inputs = self._inputs + (self.update.inputs if self.update else [])
        for index, position in self._from_call:
            inputs[index] = call.tensors[position]
        return inputs

    def static_inputs(self) -> list[int]:
        """List the positions of the arguments that stay at their addresses throughout a fit.

        torch records another CUDA graph whenever one of them moves. Constants and hyperparameters
        are made anew for each recording, so they are not among them.
        """
        state = set(map(id, self._state))
        if self.update:
            state.update(map(id, self.update.state))
        inputs = self._inputs + (self.update.inputs if self.update else [])
        return [index for index, tensor in enumerate(inputs) if id(tensor) in state]

    def run(self, call: Call) -> dict[str, Any]:
        """Run the program, leave the gradients on the parameters, and return the loss's output."""
        with torch.set_grad_enabled(False):
            results = self.program(self.inputs(call))
        if self.update:  # so that autograd refuses a graph that saved the old weights
            torch.autograd.graph.increment_version(self.trained)
        self.leave_gradients(results[len(self.tape.outputs) :])
        return {name: _filled(value, results) for name, value in self._template.items()}

    def run_many(
        self, call: Call, batches: Iterator[Batch], update: Callable[[Any], None] | None
    ) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Take steps on batches like that of `call`, unchecked; yield what the history needs."""
        program, places, results = self.program, self._from_call, None
        entries = [(name, value) for name, value in self._template.items() if name != "y_pred"]
        inputs: list[Any] = []
        for batch in itertools.islice(batches, self.steps_left - 1):
            inputs = inputs or [tensor.detach() for tensor in self.inputs(call)]
            fields = batch.X, batch.y, batch.weight
            tensors = fields if type(batch.X) is type(batch.y) is Tensor else leaves(fields)
            for index, position in places:
                inputs[index] = tensors[position]
            results = program(inputs.copy())
            self.steps_left -= 1
            if update:
                update(results[len(self.tape.outputs) :])
            yield batch, {name: _filled(value, results) for name, value in entries}
        if results:
            self.leave_gradients(results[len(self.tape.outputs) :])

    def leave_gradients(self, gradients: Sequence[Tensor]) -> None:
        """Put a step's gradients on the parameters."""
        for parameter, gradient in zip(self.trained, gradients, strict=True):
            parameter.grad = gradient

    def _add_output(self, recorder: Recorder, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            self.tape.outputs.append(recorder.refer(leaf))
            return _Output(len(self.tape.outputs) - 1)
        if not isinstance(leaf, (*PLAIN, np.generic)):
            self.problem = f"the loss returns a {type(leaf).__name__}"
        return leaf


class _Output:
    """Stands for one of the program's results."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"output {self.index}"


def _filled(template: Any, results: Sequence[Tensor]) -> Any:
    if isinstance(template, _Output):
        return results[template.index]
    return map_leaves(lambda x: results[x.index] if isinstance(x, _Output) else x, template)
