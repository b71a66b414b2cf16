"""The one protocol by which a tape takes the place of a step's Python code."""

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from netwrap._capture.call import Call, SideEffects, are_same
from netwrap._capture.guard import Guard
from netwrap._capture.observer import Code, Observer
from netwrap._capture.recording import Recording, Run
from netwrap._data.batch import Batch
from netwrap._model.means import Output
from netwrap._model.optimizer_rules import GradientStep
from netwrap._utils.nested import leaves

if TYPE_CHECKING:
    from netwrap._capture.recorder import CheckingRecorder

ADVICE = "keep a value that changes in a buffer, and change that in place"
_MAX_RECORDINGS = 12  # in a row, without a step that ran from its tape
_MAX_CAPTURES = 16  # kinds of call that are remembered

PythonStep = Callable[[], Output]  # the forward and backward pass, from zeroed gradients


class State(enum.Enum):
    """What the next step does, for one kind of call."""

    OBSERVE = "runs the code, to learn which code that is, and builds a guard for it"
    CHECK = "runs the code under the guard, which shows whether it has side effects"
    VERIFY = "records the code, and lets the back end judge the tape"
    RUN = "runs the tape, as long as the guard finds no change"


@dataclass
class Capture:
    """What is known of the calls with one signature."""

    state: State
    objects: list[object]  # kept alive, as the signature has their identities
    code: Code | None = None  # that has been seen to run
    guard: Guard | None = None
    recording: Recording | None = None

    def has_seen(self, code: Code) -> bool:
        """Tell whether all of `code` has run before, so that the guard covers it."""
        return self.code is not None and code.keys() <= self.code.keys()


@dataclass(kw_only=True)
class Attempt:
    """A step that has just been recorded without side effects, and has not been undone yet."""

    recording: Recording
    recorder: "CheckingRecorder"
    call: Call
    guard: Guard
    output: Output
    python_step: PythonStep
    previous: Recording | None  # of the same kind of call
    previous_was_trusted: bool  # whether it has stood in for the code under this very guard


@dataclass
class Verdict:
    """How a back end has ended an attempt. Either way, exactly one step has been taken."""

    output: Output
    is_verified: bool = False
    has_run: bool = False  # whether the step that counts is the program's
    has_updated: bool = False  # whether the weights are already clipped and updated
    problem: str | None = None  # why it gives up


class Backend:
    """A way to run a tape."""

    # If so, ordinary steps and taped ones can alternate. The back end verifies by running the code
    # once more, which OBSERVE and CHECK make safe. If not, every step must go through the program,
    # or its rounding would depend on when it was recorded: so a capture starts at VERIFY.
    gives_same_bits: bool
    remark = ""  # why it has left steps, or a part of each, to ordinary code

    def takes(self, batch: Batch) -> bool:
        """Tell whether steps on such batches are worth a tape."""
        raise NotImplementedError

    def count_repeats(self, batch: Batch, n_steps: int) -> None:
        """Learn of steps on batches like this one, for which `takes` was not asked."""

    def problem_with(self, guard: Guard, n_runs: int) -> str | None:
        """Say why the code under a new guard is not for this back end, after so many runs."""
        return None

    def verify(self, attempt: Attempt) -> Verdict:
        """Give the recording its program, finish the step, and judge the tape."""
        raise NotImplementedError

    def fall_back(
        self, recorder: "CheckingRecorder", output: Output, python_step: PythonStep
    ) -> Output:
        """End a step whose tape is of no use. By default the recorded step, `output`, stands."""
        return output

    def still_fits(self, recording: Recording) -> bool:
        """Tell whether a verified program can take the next step, as far as the back end knows."""
        return True

    def report(self, problem: str) -> None:
        """Learn why the rest of the fit takes ordinary steps."""


class CapturedStep:
    """One optimizer's step. Each call takes exactly one, and moves its kind of call on.

    OBSERVE -> CHECK -> VERIFY -> RUN. A change sends a capture back to its first state, and a
    problem turns the whole thing off for the rest of the fit.
    """

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self.backend = backend
        self.device = device
        self.problem: str | None = None  # that has turned it off
        self.on_problem: Callable[[], None] | None = None
        self.on_repeats: Callable[[Batch, int], None] = backend.count_repeats
        self.has_updated = False  # in the last step
        self._first_state = State.OBSERVE if backend.gives_same_bits else State.VERIFY
        self._captures: dict[Hashable, Capture] = {}
        self._n_recordings = 0
        self._n_runs = 0
        self._last_run: tuple[Recording, Guard, Call] | None = None

    @property
    def ran(self) -> bool:
        """Whether steps have run from a tape, and the next could."""
        return self._n_runs > 0 and self.problem is None

    @property
    def why(self) -> str:
        """What has kept steps from their tapes, if anything has."""
        return self.problem or self.backend.remark

    def takes(self, batch: Batch) -> bool:
        """Tell whether the step on `batch` goes through `step`."""
        return self.problem is None and self.backend.takes(batch)

    def turn_off(self, problem: str) -> None:
        """Leave all further steps to the Python code."""
        self.problem = problem
        self._captures.clear()
        self.backend.report(problem)
        if self.on_problem is not None:
            self.on_problem()

    def step(self, python_step: PythonStep, call: Call, parameters: list[Tensor]) -> Output:
        """Leave the gradients of the call's loss on `parameters`, and return its output."""
        capture = self._captures.get(call.signature) or self._add_capture(call)
        self.has_updated = False
        self._last_run = None

        has_changed = capture.guard is not None and capture.guard.change() is not None
        was_trusted = capture.state is State.RUN and not has_changed
        if has_changed or (was_trusted and not self._can_run(capture, parameters)):
            capture.state = self._first_state

        if capture.state is State.RUN:
            return self._run(capture, call, python_step, parameters)
        if capture.state is State.OBSERVE:
            return self._observe(capture, call, python_step)
        if capture.state is State.CHECK:
            return self._check(capture, call, python_step)
        if has_changed and capture.code is not None:
            capture.guard = Guard(call.objects, capture.code)
        return self._verify(capture, call, python_step, parameters, was_trusted)

    def open_run(
        self,
        batch: Batch,
        make_update: Callable[[list[Tensor]], GradientStep],
        check_loss: Callable[..., None],
    ) -> Run | None:
        """Return what repeats the last step on the next batches, if that ran from its tape."""
        if self._last_run is None:
            return None
        recording, guard, call = self._last_run
        self._last_run = None
        fields = (batch.X, batch.y, batch.weight, batch.groups, batch.index)
        if not are_same(call.tensors, leaves(fields)):
            return None  # a run knows only the tensors of the batch, in their order
        return Run(recording, guard, call, make_update, check_loss, self._count_repeats)

    def _count_repeats(self, batch: Batch, n_steps: int) -> None:
        self._n_runs += n_steps
        self.on_repeats(batch, n_steps)

    def _add_capture(self, call: Call) -> Capture:
        if len(self._captures) == _MAX_CAPTURES:
            del self._captures[next(iter(self._captures))]
        self._captures[call.signature] = Capture(self._first_state, call.objects)
        return self._captures[call.signature]

    def _can_run(self, capture: Capture, parameters: list[Tensor]) -> bool:
        recording = capture.recording
        assert recording is not None
        return (
            recording.steps_left > 1
            and are_same(parameters, recording.parameters)
            and self.backend.still_fits(recording)
        )

    # The states

    def _observe(self, capture: Capture, call: Call, python_step: PythonStep) -> Output:
        observer = Observer()
        with observer.active():
            output = python_step()
        problem = observer.problem_in_libraries()
        if problem is None:
            try:
                capture.guard = Guard(call.objects, observer.code)
                capture.guard.unseen_closures -= call.closures
                problem = capture.guard.problem
                problem = problem or self.backend.problem_with(capture.guard, self._n_runs)
            except Exception as error:  # the user's objects may refuse to be looked at
                problem = f"an object cannot be watched ({error!r})"
        if problem:
            self.turn_off(problem)
        capture.code = observer.code
        capture.state = State.CHECK
        return output

    def _check(self, capture: Capture, call: Call, python_step: PythonStep) -> Output:
        side_effects = SideEffects(call, capture.guard)
        output = python_step()
        if problem := side_effects.found():
            self.turn_off(problem)
        capture.state = State.VERIFY
        return output

    def _verify(
        self,
        capture: Capture,
        call: Call,
        python_step: PythonStep,
        parameters: list[Tensor],
        was_trusted: bool,
    ) -> Output:
        try:
            from netwrap._capture.recorder import CheckingRecorder
        except (ImportError, AttributeError) as error:
            self.turn_off(f"this version of torch cannot record a step ({error})")
            return python_step()

        same_bits = self.backend.gives_same_bits
        # Where the code will run again, all that it can reach must be as it was.
        in_reach = []
        if same_bits and capture.guard is not None:
            in_reach = [*call.tensors, *capture.guard.tensors.values()]
        recorder = CheckingRecorder(self.device, in_reach, for_compiler=not same_bits)
        side_effects = SideEffects(call, capture.guard)
        _zero_gradients(parameters)
        try:
            with recorder.recording():
                output = python_step()
            recording = Recording(recorder, call, output, parameters)
        except Exception as error:
            if not same_bits:  # the code is not known to be safe to run twice
                raise
            self.turn_off(f"recording the step failed ({error!r})")
            recorder.undo()
            return python_step()  # which raises what is not the recorder's doing
        if side_effect := side_effects.found():
            self.turn_off(recording.problem or side_effect)
            return output  # as running the code again would repeat it

        # Side effects of code that runs for the first time cannot have been noticed.
        is_checked = same_bits or capture.has_seen(recorder.observer.code)
        if not recording.problem and not is_checked:
            capture.code = recorder.observer.code
            capture.guard = Guard(call.objects, capture.code)
        self._n_recordings += 1
        if problem := recording.problem or self._problem_with(recording, capture, call):
            self.turn_off(problem)
            return self.backend.fall_back(recorder, output, python_step)

        assert capture.guard is not None
        attempt = Attempt(
            recording=recording,
            recorder=recorder,
            call=call,
            guard=capture.guard,
            output=output,
            python_step=python_step,
            previous=capture.recording,
            previous_was_trusted=was_trusted,
        )
        verdict = self.backend.verify(attempt)
        if verdict.problem:
            self.turn_off(verdict.problem)
        capture.recording = recording
        capture.state = State.RUN if verdict.is_verified and is_checked else State.VERIFY
        self.has_updated = verdict.has_updated
        self._n_runs += verdict.has_run
        return verdict.output

    def _problem_with(self, recording: Recording, capture: Capture, call: Call) -> str | None:
        assert capture.guard is not None
        problem = recording.problem_under(capture.guard, call)
        if problem is None and self._n_recordings > _MAX_RECORDINGS:
            return f"its shapes or Python values change at every step; {ADVICE}"
        return problem

    def _run(
        self, capture: Capture, call: Call, python_step: PythonStep, parameters: list[Tensor]
    ) -> Output:
        recording = capture.recording
        assert recording is not None and capture.guard is not None
        if len(recording.trained) < len(parameters):  # else the run replaces all gradients
            _zero_gradients(parameters)
        try:
            output = recording.run(call)
        except Exception as error:
            if recording.update is not None:
                raise
            # Mostly the batch is at fault, and the code raises the error that the user expects.
            self.turn_off(f"a step failed on its tape ({error!r})")
        else:
            recording.steps_left -= 1
            self._n_recordings = 0
            self._n_runs += 1
            self._last_run = (recording, capture.guard, call)
            self.has_updated = recording.update is not None
            return output
        return python_step()


def _zero_gradients(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
