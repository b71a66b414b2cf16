"""State that a component keeps in plain objects, such as a running mean in a class of its own.

An object that building the component gives again is a setting, and stays out of the file. The
attributes of any other are stored, and a trial of loading shows whether that brings it back.
"""

import copy
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from netwrap._model import attributes, seeds
from netwrap._model.model import Model
from netwrap._storage import contents

Selector = Callable[[Any], bool]

# The digests of the objects that a module begins with, so that a checkpoint need not build it.
_FIRST: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def built_again(model: Model, seed: int, device: torch.device | None = None) -> Model:
    """Build a model's components once more, as loading would."""
    runtime = dataclasses.replace(model.runtime, device=device or model.runtime.device)
    with seeds.preserved_generators(model.runtime.device):
        seeds.seed_globals(seed, model.runtime.device)
        return Model.build(model.config, runtime, copy.copy(model.task), model.schema, seed)


def find_state(model: Model) -> tuple[Selector, list[str]]:
    """Return a test for the objects to store, and name what would not come back even so."""
    module = model.components["module"]
    if _digests(model) <= _FIRST.get(module, set()):
        return attributes.no_object, []
    try:
        twin = built_again(model, model.progress.seed, torch.device("cpu"))
    except Exception:  # a class that can be built only once
        return attributes.no_object, []
    first = _FIRST[module] = _digests(twin)

    def has_changed(value: Any) -> bool:
        return contents.digest(value) not in (None, *first)

    lost: list[str] = []
    for name, part in model.components.items():
        other = twin.components.get(name)
        if type(other) is not type(part):  # the user has put in another, which they pass to load
            continue
        try:
            state = attributes.state_of(part, enters=has_changed)
            attributes.load_state(other, state, model.built.get(name, ""))
        except RecursionError:
            return attributes.no_object, [name]
        except RuntimeError:  # its layers have changed, which loading says
            continue
        lost += attributes.lost_objects(_tree(part), _tree(other), name)
    return has_changed, lost


def _tree(part: Any) -> Any:
    return attributes.digests_of(part, contents.digest)


def _digests(model: Model) -> set[str]:
    found: set[str] = set()

    def note(value: Any) -> None:
        if digest := contents.digest(value):
            found.add(digest)

    for part in model.components.values():
        attributes.digests_of(part, note)
    return found
