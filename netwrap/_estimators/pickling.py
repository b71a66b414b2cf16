"""An estimator's state for pickle, `copy.deepcopy` and skops."""

from typing import Protocol

import torch

from netwrap._estimators.views import View
from netwrap._model.config import Config
from netwrap._model.copying import (
    copy_instance,
    hooked_tensors,
    outside_objects,
    reachable,
    register_hooks,
)
from netwrap._model.model import Model
from netwrap._storage import form, plain
from netwrap._storage.migrations import from_pickle_of_1
from netwrap._tasks.general import Task
from netwrap._training.callback import pass_on_new_parameters
from netwrap._utils.params import stock_defaults
from netwrap._utils.types import Params, State


class _Net(Protocol):
    _model: Model | None

    def _current(self) -> Model | None: ...
    def _config(self, params: Params) -> Config: ...
    def _new_task(self, params: Params) -> Task: ...


def get_state(net: _Net, net_type: type, *, for_skops: bool) -> State:
    """Return what a pickle of `net` holds. `net_type` is the base class of all nets."""
    state = _pickled_state(net, net_type)
    return {"_plain": plain.for_skops(state)} if for_skops else state


def _pickled_state(net: _Net, net_type: type) -> State:
    state = {k: v for k, v in vars(net).items() if k not in ("_model", "_trainer")}
    if model := net._current():
        pass_on_new_parameters(model)  # the unpickled net could not tell which are new
        state["_stored"] = form.for_pickle(model)
    parts = reachable(state, lambda part: not isinstance(part, net_type))
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if hooked := hooked_tensors(tensors):  # torch's pickle of a tensor leaves them out
        state["_tensor_hooks"] = hooked
    if all(tensor.is_leaf and tensor.device.type in ("cpu", "meta") for tensor in tensors):
        return state
    nets = [part for part in parts if isinstance(part, net_type)]  # each moves by itself
    return copy_instance(state, nets + outside_objects(state), to_cpu=True)


def set_state(net: _Net, state: State) -> None:
    """Fill a new `net` from what `get_state` returned, in this release or an earlier one."""
    if "_plain" in state:
        more = {name: value for name, value in state.items() if name != "_plain"}
        state = plain.from_skops(*state["_plain"]) | more
    # A pickle of an earlier release lacks the parameters that have been added since.
    added = {k: v for k, v in stock_defaults(type(net)).items() if k not in state}
    net.__dict__.update(added | state)
    net.__dict__.pop("_later_given", None)
    for tensor, hooks in net.__dict__.pop("_tensor_hooks", ()):
        register_hooks(tensor, hooks)
    if isinstance(state.get("_model"), Model):  # a subclass has stored its plain `__dict__`
        return
    stored, released = net.__dict__.pop("_stored", None), net.__dict__.pop("_model", None)
    if stored := stored or (released and from_pickle_of_1(released)):
        params = {**added, **stored["params"]}
        net._model = form.from_pickle(stored, net._config(params), net._new_task(params))
    for name in state if released else ():  # format 1 held the fitted attributes themselves
        if isinstance(getattr(type(net), name, None), View):
            setattr(net, name, net.__dict__.pop(name))
