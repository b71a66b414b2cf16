"""The back end that compiles: forward, loss, backward and update as one compiled graph."""

from collections.abc import Hashable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

from netwrap._capture.call import are_same
from netwrap._capture.captured_step import ADVICE, Attempt, Backend, Verdict
from netwrap._capture.compiled_update import CompiledUpdate
from netwrap._capture.compiler import CompilerError, program_for, program_key
from netwrap._capture.recording import Recording
from netwrap._capture.tape import Program, Tape
from netwrap._data.batch import Batch
from netwrap._model.means import Output
from netwrap._model.optimizer_rules import RULES
from netwrap._model.optimizers import parameters_of
from netwrap._model.snapshot import Snapshot
from netwrap._model.update import clip, has_step_hooks
from netwrap._utils.errors import warn

_VERIFY_EVERY = 500  # steps between recordings that look for what the guard cannot see
_MAX_PROGRAMS = 6  # for one optimizer in one fit
_MAX_UNASKED_PROGRAMS = 2  # as for a fit that thaws its layers once
_TOLERANCE = 0.02
_HALF_TOLERANCE = 0.2
_NOISE = 1e-5  # in a loss or a gradient that is nearly 0
_USUAL_SIZES = 2  # of batches in a fit: a full one, and an epoch's last


class CompiledFit:
    """What the optimizers of one fit share: the batch size that is compiled, and the warnings."""

    def __init__(self, *, was_asked_for: bool = True) -> None:
        self.was_asked_for = was_asked_for  # by `compile=True`
        self._sizes: list[int] = []
        self._warned: set[str] = set()

    def compiles(self, n_rows: int) -> bool:
        """Tell whether batches of this size are compiled. The fit's first batch decides."""
        if n_rows not in self._sizes and len(self._sizes) <= _USUAL_SIZES:
            self._sizes.append(n_rows)
            if len(self._sizes) > _USUAL_SIZES:
                self.warn("compiles only batches of the first size", "the batch size varies")
        return n_rows == self._sizes[0]

    def warn(self, outcome: str, reason: str) -> None:
        """Say once what `compile=True` does instead, and why."""
        if self.was_asked_for and outcome not in self._warned:
            self._warned.add(outcome)
            warn(f"compile=True {outcome}: {reason}.")


class Inductor(Backend):
    """Trusts a tape that two steps in a row have written.

    A recording is undone and then run by its program. So a step's rounding does not depend on
    whether it was recorded, and a resumed fit equals an unbroken one.
    """

    gives_same_bits = False

    def __init__(
        self,
        name: str,
        optimizer: Optimizer,
        clip: float | None,
        fit: CompiledFit,
        *,
        exchanges_gradients: bool,
        update_obstacle: str | None,
    ) -> None:
        self._name = name
        self._optimizer = optimizer
        self._clip = clip
        self._fit = fit
        self._exchanges_gradients = exchanges_gradients
        self._update_obstacle = update_obstacle  # what in the fit keeps the update out of the graph
        self._keys: set[Hashable] = set()  # of the programs

    def takes(self, batch: Batch) -> bool:
        if not self._fit.compiles(batch.n_rows):
            return False
        return any(parameter.requires_grad for parameter in parameters_of(self._optimizer))

    def report(self, problem: str) -> None:
        self._fit.warn(f"runs the steps of {self._name!r} uncompiled", problem)

    def still_fits(self, recording: Recording) -> bool:
        if recording.update is None:
            return not self._can_update()
        return self._can_update() and recording.update.refresh()

    def verify(self, attempt: Attempt) -> Verdict:
        recording = attempt.recording
        is_verified = self._repeats_previous(attempt)
        if not recording.trained:
            return Verdict(attempt.output)
        if self._can_update():
            if not self._keys:
                self._take_an_idle_step()
            recording.update = CompiledUpdate(self._optimizer, recording.trained, self._clip)
            if not recording.update.is_ready:
                return Verdict(attempt.output)

        formula = None if recording.update is None else recording.update.formula
        key = program_key(recording.tape, formula)
        is_new = key not in self._keys
        self._keys.add(key)
        most = _MAX_PROGRAMS if self._fit.was_asked_for else _MAX_UNASKED_PROGRAMS
        if len(self._keys) > most:
            problem = f"changing shapes or Python values gave {most} graphs; {ADVICE}"
            return Verdict(attempt.output, problem=problem)
        try:
            program = program_for(
                key,
                recording.tape,
                formula,
                recording.inputs(attempt.call),
                recording.static_inputs(attempt.call),
                recording.trained[0].device,
            )
        except CompilerError as error:
            return Verdict(attempt.output, problem=str(error))

        recording.program = _without_gradients(program)
        recording.steps_left = _VERIFY_EVERY
        output = self._run_recorded_step(attempt, is_new)
        if output is None:
            problem = "the compiled step differs from the step itself"
            return Verdict(attempt.python_step(), problem=problem)
        return Verdict(output, is_verified, has_run=True, has_updated=recording.update is not None)

    def _run_recorded_step(self, attempt: Attempt, is_new: bool) -> Output | None:
        """Take the step again, by the program. If a new one gives other results, take it back."""
        recording = attempt.recording
        device = recording.trained[0].device
        if not is_new:
            attempt.recorder.undo()
            return recording.run(attempt.call)

        if recording.update is not None and self._clip is not None:
            clip(recording.trained, self._clip)  # as the program returns clipped gradients
        expected = _Outcome.of(attempt.output, recording.trained)
        attempt.recorder.undo()
        before = Snapshot()
        before.keep_generators(device)
        before.keep_values(recording.inputs(attempt.call))
        output = recording.run(attempt.call)
        if _Outcome.of(output, recording.trained).is_close_to(expected, _tolerance(recording.tape)):
            return output
        before.restore()
        return None

    def _repeats_previous(self, attempt: Attempt) -> bool:
        """Compare with the last recording. Raise if steps have run from one that is outdated."""
        previous = attempt.previous
        if previous is None:
            return False
        if attempt.recording.repeats(previous):
            return True
        same_parameters = are_same(attempt.recording.parameters, previous.parameters)
        if attempt.previous_was_trusted and same_parameters:
            raise ValueError(
                "The loss depends on something that changed where a compiled step cannot see it, "
                f"so up to {_VERIFY_EVERY} steps used its old value. Fit again with "
                "compile=False, or keep that value in an attribute or a buffer."
            )
        return False

    def _can_update(self) -> bool:
        """Tell whether clipping and the update can be part of the program."""
        if self._exchanges_gradients:  # the workers do so between backward and update
            return False
        if type(self._optimizer) not in RULES:
            *others, last = (kind.__name__ for kind in RULES)
            reason = f"{type(self._optimizer).__name__} is not {', '.join(others)} or {last}"
        elif self._update_obstacle is not None:
            reason = self._update_obstacle
        elif has_step_hooks(self._optimizer):
            reason = "the optimizer has step hooks"
        else:
            return True
        self.remark = f"the update is not compiled: {reason}"
        self._fit.warn("compiles the forward and backward passes, but not the update", reason)
        return False

    def _take_an_idle_step(self) -> None:
        """Step without gradients, which changes nothing. Schedulers warn until they see a step."""
        parameters = parameters_of(self._optimizer)
        gradients = [parameter.grad for parameter in parameters]
        self._optimizer.zero_grad()
        self._optimizer.step()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


class _Outcome(NamedTuple):
    """What a compiled step must have in common with the recorded one, up to rounding."""

    loss: Tensor
    gradients: list[Tensor]

    @classmethod
    def of(cls, output: Output, parameters: list[Tensor]) -> Self:
        return cls(output["loss"], [p.grad for p in parameters if p.grad is not None])

    def is_close_to(self, expected: Self, tolerance: float) -> bool:
        """Compare all gradients as one vector, as rounding can flip single ReLUs and maxima."""
        size = get_total_norm(expected.gradients)
        if not size.isfinite():  # the fit has diverged, and says so by itself
            return True
        pairs = zip(self.gradients, expected.gradients, strict=True)
        distance = get_total_norm([ours - theirs for ours, theirs in pairs])
        has_loss = torch.allclose(self.loss, expected.loss, rtol=tolerance, atol=_NOISE)
        return has_loss and bool(distance <= tolerance * size + _NOISE)


def _tolerance(tape: Tape) -> float:
    """Return the relative error that rounding may cause. Compiled code rounds less often."""
    dtypes: set[object] = {dtype for _, _, dtype, _ in tape.inputs}
    dtypes.update(operation.kwargs.get("dtype") for operation in tape.operations)
    return _HALF_TOLERANCE if dtypes & {torch.float16, torch.bfloat16} else _TOLERANCE


def _without_gradients(program: Program) -> Program:
    def run(inputs: list[Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(False):
            return program(inputs)

    return run
