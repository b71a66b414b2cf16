"""An estimator's state for pickle, `copy.deepcopy` and skops.

The state is the estimator's attributes, without its model, and these entries:

- `_stored`: the model in its stored form;
- `_tensor_hooks`: the gradient hooks, which torch's pickle of a tensor leaves out;
- `_assigned`: the names of fitted attributes that the state holds beside the model;
- `_lost_hooks`: set by a release that could not pickle gradient hooks, if there were any;
- `_plain`: all of the above as plain data, for skops.
"""

from typing import Protocol

import torch

from netwrap._checks.catalog import refuse
from netwrap._estimators.views import View
from netwrap._model.config import Config
from netwrap._model.copying import (
    copy_instance,
    hooked_tensors,
    hooks_of,
    outside_objects,
    reachable,
    register_hooks,
)
from netwrap._model.model import Model
from netwrap._storage import form, legacy, plain
from netwrap._tasks.general import Task
from netwrap._training.callback import pass_on_new_parameters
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
    state = {name: value for name, value in vars(net).items() if name not in ("_model", "_trainer")}
    model = net._current()
    if model is not None:
        pass_on_new_parameters(model)  # the unpickled net could not tell which are new
        state["_stored"] = form.for_pickle(model)

    parts = reachable(state, lambda part: not isinstance(part, net_type))
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    hooked = hooked_tensors(tensors)
    if hooked:
        state["_tensor_hooks"] = hooked
    if all(tensor.is_leaf and tensor.device.type in ("cpu", "meta") for tensor in tensors):
        return state
    # A pickle must open on a machine without a GPU. A net inside this one moves by itself.
    nets = [part for part in parts if isinstance(part, net_type)]
    return copy_instance(state, nets + outside_objects(state), to_cpu=True)


def set_state(net: _Net, state: State) -> None:
    """Fill a new `net` from what `get_state` returned, in this release or an earlier one."""
    if "_plain" in state:
        subclass_entries = {name: value for name, value in state.items() if name != "_plain"}
        state = plain.from_skops(*state["_plain"]) | subclass_entries
    state = legacy.upgrade_pickle(type(net), state)
    stored = state.pop("_stored", None)
    assigned = state.pop("_assigned", ())
    for tensor, hooks in state.pop("_tensor_hooks", ()):
        register_hooks(tensor, hooks)

    vars(net).update(state)
    if stored is not None:
        params = stored["params"]
        net._model = form.from_pickle(stored, net._config(params), net._new_task(params))
    for name in assigned:
        if isinstance(getattr(type(net), name, None), View):
            setattr(net, name, vars(net).pop(name))


def check_lost_hooks(net: _Net, config: Config, earlier: Model | None) -> None:
    """Refuse to train a module that an old pickle has stripped of its gradient hooks."""
    if not getattr(net, "_lost_hooks", False):
        return
    if earlier is not None:
        modules = list(earlier.modules.values())
    else:  # a class or a function registers them again; an instance cannot
        modules = [x for x in config.params.values() if isinstance(x, torch.nn.Module)]
    if modules and not any(hooks_of(p) for module in modules for p in module.parameters()):
        refuse(
            config.params,
            "lost_hooks",
            "This net was pickled by an earlier release, which dropped the hooks on its "
            "parameters, so it would train without them. Register them again.",
        )
