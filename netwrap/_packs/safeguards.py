"""The checks that the user's code does in a pack what it does in plain fits.

A pack builds all modules before it trains any, runs the code of one for all, and soon replays that
without running it. Each is wrong for code with side effects. In the order in which they run:

- `Builders` watches the constructors.
- `rehearse` tries a step on a copy of the module.
- `Audit` compares the pack's first step with a member's plain step.
- `EpochChecks` looks for changes before and after the steps of each epoch.
"""

import contextlib
import functools
import inspect
import logging
import operator
import pickle
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from types import CodeType, FrameType

import numpy as np
import torch
from torch import Tensor, nn

from netwrap._capture.guard import TENSOR_VERSION, Guard, same
from netwrap._capture.observer import Code, Observer, is_library
from netwrap._data.batch import Batch
from netwrap._model.copying import copy_instance
from netwrap._model.means import as_output
from netwrap._model.modes import layers_of
from netwrap._model.seeds import preserved_generators, set_torch_state
from netwrap._model.snapshot import Snapshot
from netwrap._packs.draws import Generators, Randomness
from netwrap._packs.eligibility import code_state
from netwrap._packs.fits import Unpackable, params_key
from netwrap._packs.member import Member
from netwrap._packs.own_loss import SharedNet
from netwrap._packs.replay import call_directly
from netwrap._packs.vmap import BatchedModule, batched_gradients, batched_losses, named_tensors
from netwrap._training.kernels import Kernels, uses_cheaper_kernels
from netwrap._utils.errors import filtering_warnings
from netwrap._utils.nested import map_tensors
from netwrap._utils.origins import is_installed
from netwrap._utils.types import Params

_MAX_ITEMS = 1000  # a larger container is data, such as a vocabulary, and holds no settings
# The relative error that an audit allows. In single precision, rounding can tip a ReLU or a
# maximum, and so change one row's gradient.
_TOLERANCE = {torch.float32: 0.05, torch.float64: 1e-6}
_FLOOR = 0.01  # of the norm of all gradients: one that should be zero holds only rounding


# While modules are built


class Builders:
    """Notices a constructor that changes what other fits can read, as `args.dropout = p` does.

    Each member would then run with the value of the last one. The user's classes and factories are
    watched once for each of their settings.
    """

    def __init__(self) -> None:
        self._change: str | None = None
        # A key has the ids of the settings, which stay unique only while these are alive.
        self._seen: dict[Hashable, Params] = {}

    def obstacle(self, params: Params) -> str:
        """Say why a net with these parameters must be built only when it trains, if it must."""
        if self._change and _users_builders(params):
            return f"building a module changes what other fits can read ({self._change})"
        return ""

    @contextlib.contextmanager
    def watching(self, params: Params) -> Iterator[None]:
        """Watch the builders among a net's parameters while its fit is set up."""
        builders = _users_builders(params)
        settings = {
            name: value
            for name, value in params.items()
            if name.startswith(("module", "criterion"))
        }
        key = params_key(settings)
        if not builders or key in self._seen:
            yield
            return
        self._seen[key] = settings
        observer = _BuildObserver(builders)
        try:
            with observer.active():
                yield
        finally:
            if self._change is None:
                self._change = observer.change


def _users_builders(params: Params) -> dict[int, object]:
    """Find the user's callables that build a component, by the id of the code they start in."""
    specs = [params["module"]]
    if isinstance(params["criterion"], type):  # a function is the loss itself
        specs.append(params["criterion"])
    builders: dict[int, object] = {}
    for spec in specs:
        if not callable(spec) or isinstance(spec, nn.Module):
            continue
        function = _first_function(spec)
        if hasattr(function, "__code__") and not is_library(function.__module__):
            builders[id(function.__code__)] = spec
    return builders


def _first_function(builder: object) -> object:
    """Return the function that a call of `builder` starts in, without its decorators."""
    while isinstance(builder, functools.partial):
        builder = builder.func
    if isinstance(builder, type):
        return inspect.unwrap(builder.__init__)  # type: ignore[misc]
    assert callable(builder)
    unwrapped = inspect.unwrap(builder)
    if inspect.isroutine(unwrapped):
        return unwrapped
    return type(unwrapped).__call__


class _BuildObserver(Observer):
    """Sets a guard as each function of a builder starts, and asks all when the builder ends."""

    def __init__(self, builders: dict[int, object]) -> None:
        super().__init__()
        self.change: str | None = None
        self._builders = builders  # those that have not started yet
        self._running: FrameType | None = None  # the frame of the builder that runs
        self._package = ""  # of that builder
        self._guards: dict[CodeType, Guard] = {}

    def notice(self, frame: FrameType, event: str, function: object) -> None:
        """Take one event of `sys.setprofile`."""
        if self._running is None and id(frame.f_code) not in self._builders:
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "return" and frame is self._running:
                self._end_builder()
        except Exception:  # it would be raised in the user's code
            self.change = "something that cannot be watched"

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        module_name = str(frame.f_globals.get("__name__"))
        package = module_name.partition(".")[0]
        if self._running is None:
            self._running = frame
            self._package = package
            builder = self._builders.pop(id(code))
            self._guards[code] = SharedStateGuard([builder], frame)
        elif code not in self._guards:
            is_users = not (is_library(module_name) or is_installed(module_name))
            if is_users or package == self._package:
                self._guards[code] = SharedStateGuard(self._captured(frame), frame)

    def _captured(self, frame: FrameType) -> list[object]:
        """List a function's captured values, unless the builder has only just made them."""
        is_defined_in_builder = any(frame.f_code in outer.co_consts for outer in self._guards)
        if is_defined_in_builder:
            return []
        return [frame.f_locals.get(name) for name in frame.f_code.co_freevars]

    def _end_builder(self) -> None:
        for guard in self._guards.values():
            if self.change is None:
                self.change = guard.change()
        self._guards.clear()
        self._running = None
        if not self._builders:
            sys.setprofile(None)  # the rest of the setup runs at full speed


class SharedStateGuard(Guard):
    """A guard on all attributes, and on tensors' contents. It skips what it cannot watch."""

    def __init__(self, roots: Iterable[object], frame: FrameType) -> None:
        super().__init__(roots, {frame.f_code: frame.f_globals}, tensor_attributes=TENSOR_VERSION)

    def _visit(self, value: object) -> None:
        is_frame = hasattr(type(value), "shape") and not isinstance(value, Tensor | np.ndarray)
        is_large = isinstance(value, dict | list | set | tuple) and len(value) > _MAX_ITEMS
        # Frames and loggers fill their caches when they are merely read.
        if not (is_frame or is_large or isinstance(value, logging.Logger)):
            super()._visit(value)
        self.problem = None  # or the walk would stop here

    def _named(self, owner: type, names: Iterable[str]) -> list[str]:
        if str(owner.__module__).startswith("netwrap"):
            return super()._named(owner, names)
        return [name for name in names if name in self._names or not name.startswith("__")]


# Before a pack starts


def rehearse(members: Sequence[Member]) -> None:
    """Raise what the first step of a pack of these members would.

    It runs a copy of the first module, so that a refusal leaves the members fit to train alone.
    """
    member = members[0]
    module = copy_instance(member.module)
    frozen_modes = member.model.frozen_modes()
    for layer, copied in zip(layers_of([member.module]), layers_of([module]), strict=True):
        copied.training = frozen_modes.get(layer, True)  # the user's `train` may count its calls
    model = member.model.view()
    model.components["module"] = module
    own_net = None
    if member.has_own_loss:
        own_net = SharedNet([each.net for each in members]).stand_in(member.net._on(model))

    # A pack of one member
    fit = member.trainer.fit
    device = model.runtime.device
    tensors = {
        name: tensor.detach()[None].requires_grad_(tensor.requires_grad)
        for name, tensor in named_tensors(module).items()
    }
    rows = model.runtime.place(fit.source.take(fit.source.rows()[: fit.batching.size]))
    X, y, weight = map_tensors(lambda x: x[None], (rows.X, rows.y, rows.weight))
    randomness = Randomness(Generators(device, 1), range(1), call_directly, cheaper_kernels=False)
    batched = BatchedModule(module, tensors, randomness)

    guard = ModuleGuard(module)
    with preserved_generators(device), torch.enable_grad(), refusing_loops():
        losses = batched_losses(model, own_net, batched, Batch(X, y, weight, rows.n_rows))
        trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
        batched_gradients(losses.entries["loss"], trained)
    if guard.has_changed():
        raise Unpackable("the module changes its attributes while it runs")


def refusing_loops() -> contextlib.AbstractContextManager[None]:
    """Refuse an operation that `vmap` cannot batch. It would run in a loop, which gains nothing."""
    return filtering_warnings("error", Warning, "There is a performance drop")


# At the first step


class Audit:
    """Runs a member's plain forward and backward pass, keeps the results, and undoes the pass."""

    def __init__(self, member: Member, batch: Batch, generator_state: Tensor) -> None:
        model = member.model
        kernels = Kernels(cheaper=uses_cheaper_kernels(model))
        observer = Observer()
        self._tensors = [*member.module.parameters(), *member.module.buffers()]
        with Snapshot() as before:
            before.keep_values(self._tensors)
            before.keep_generators(model.runtime.device)
            set_torch_state(model.runtime.device, generator_state)
            with kernels.active(), observer.active():
                loss = as_output(member.net.compute_loss(batch))["loss"]
            loss.backward()
            self._expected_grads = self._copy_grads(loss)
            self._expected_values = self._copy_values(loss)

        # All members would share what the code changes outside their tensors.
        components = list(model.components.values())
        self._guard = Guard(components, observer.code)
        self.shared_state = _guard_shared_state(components, observer.code)
        problem = observer.problem or self._guard.problem
        if problem:
            raise Unpackable(problem)

    def check(self, loss: Tensor) -> None:
        """Compare, once the pack has left the member's gradients in place."""
        if change := self._guard.change():
            raise Unpackable(f"the module or the criterion changes its attributes ({change})")
        tolerance = _TOLERANCE.get(loss.dtype, _TOLERANCE[torch.float32])
        _require_close(self._copy_grads(loss), self._expected_grads, tolerance)
        _require_close(self._copy_values(loss), self._expected_values, tolerance)

    def _copy_grads(self, loss: Tensor) -> list[Tensor]:
        grads = [tensor.grad for tensor in self._tensors if tensor.grad is not None]
        return [grad.detach().to(loss.dtype, copy=True) for grad in grads]

    def _copy_values(self, loss: Tensor) -> list[Tensor]:
        """Copy the loss, and the tensors, which a forward pass may change as batch norm does."""
        return [tensor.detach().to(loss.dtype, copy=True) for tensor in (loss, *self._tensors)]


def _require_close(results: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    norms = torch.stack([tensor.norm() for tensor in expected])
    errors = torch.stack([(a - b).norm() for a, b in zip(results, expected, strict=True)])
    allowed = tolerance * (norms + _FLOOR * norms.norm())
    if (errors > allowed).any():
        raise Unpackable("a member's step in a pack differs from its own")


def _guard_shared_state(components: Sequence[object], code: Code) -> Guard:
    """Watch what a step's `code` reads outside the members: globals, classes and closures."""
    layers = layers_of(part for part in components if isinstance(part, nn.Module))
    held = list(components)
    for layer in layers:
        held.extend(vars(layer).values())
    classes = [type(layer) for layer in layers]
    functions = [value for value in held if callable(value) and not isinstance(value, nn.Module)]
    return Guard([*classes, *functions], code, tensor_attributes=TENSOR_VERSION)


# At each epoch


class EpochChecks:
    """Notices the changes that a recorded step would miss, as it no longer runs the user's code."""

    def __init__(self, members: Sequence[Member], shared_state: list[Guard]) -> None:
        self.shared_state = shared_state  # from the audits
        self.shared_net = SharedNet([member.net for member in members])
        self._members = members
        self._guards = [ModuleGuard(member.module) for member in members]
        self._modes: set[tuple[bool, ...]] = set()  # of all members in all epochs

    def require_unchanged_members(self) -> None:
        """Refuse what a module's `train` or its validation has changed since the last steps."""
        for member, guard in zip(self._members, self._guards, strict=True):
            if guard.has_users_train:
                has_changed = guard.has_changed() or _has_other_code_state(member)
            else:  # only validation runs the user's code between epochs
                has_changed = member.trainer.fit.validation is not None and guard.has_changed()
            if has_changed:
                raise Unpackable("the module changes its attributes between epochs")
            self._modes.add(guard.modes())
        if len(self._modes) > 1:
            raise Unpackable("the members or the epochs keep different layers in eval mode")
        self.shared_net.require_unchanged()

    @contextlib.contextmanager
    def refusing_side_effects(self) -> Iterator[None]:
        """Refuse what only the first member's Python objects would see, or all would share."""
        random_state = global_random_state()
        yield
        if _has_other_code_state(self._members[0]):
            raise Unpackable("the module or the criterion changes its attributes while it runs")
        self.shared_net.require_unchanged()
        for guard in self.shared_state:
            if change := guard.change():
                raise Unpackable(f"the step reads something that changes during the fit ({change})")
        if global_random_state() != random_state:
            raise Unpackable("training draws from a global random generator")


def _has_other_code_state(member: Member) -> bool:
    """Tell whether the module or the criterion differs from what it was after the setup."""
    return code_state(member.trainer) != member.kind.code_state


def global_random_state() -> bytes:
    """Return the state of NumPy's and torch's generators, in a form that `==` can compare."""
    return pickle.dumps((np.random.get_state(), torch.get_rng_state().numpy()))


class ModuleGuard:
    """What one member's layers hold, and where its tensors are. Comparing takes microseconds."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = layers_of([module])
        self._tensors = [*module.parameters(), *module.buffers()]
        # Only such code runs in every member, and so can change what lies deeper.
        self.has_users_train = any(
            not is_library(type(layer).train.__module__) for layer in self._layers
        )

        # Beside its attributes, a layer has tables of parameters, buffers, layers and hooks.
        self._tables: list[dict[str, object]] = []
        for layer in self._layers:
            attributes = vars(layer)
            self._tables.append(attributes)
            self._tables += [value for value in attributes.values() if isinstance(value, dict)]
        # Each entry of a table, in two lists, so that reading all is a single `map`.
        self._holders: list[dict[str, object]] = []
        self._keys: list[str] = []
        for table in self._tables:
            keys = [key for key in table if key != "training"]
            self._holders += [table] * len(keys)
            self._keys += keys

        self._values = self._read_values()
        self._layout = self._read_layout()

    def modes(self) -> tuple[bool, ...]:
        """Tell which layers are in training mode."""
        return tuple(layer.training for layer in self._layers)

    def has_changed(self) -> bool:
        """Tell whether anything but the modes and the tensors' values differs."""
        values = self._read_values()
        are_identical = all(map(operator.is_, values, self._values))  # the quick and usual case
        if not are_identical and not all(map(same, values, self._values)):
            return True
        return self._read_layout() != self._layout

    def _read_values(self) -> list[object]:
        return list(map(dict.get, self._holders, self._keys))

    def _read_layout(self) -> tuple[list[int], list[tuple[int, bool]]]:
        """Return the tables' sizes, and each tensor's address and whether it trains."""
        tensors = [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]
        return list(map(len, self._tables)), tensors
