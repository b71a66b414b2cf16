"""One component in a file: which values are state, and come back, and which are settings.

A setting is whatever building the component gives again. It stays out of the file, so the loading
estimator decides it. Where the code does not show which a value is, a twin of the model is built.
"""

import contextlib
import copy
import enum
import inspect
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from netwrap._data.columns import is_frame
from netwrap._model import attributes, generators, seeds
from netwrap._model.attributes import ATTRIBUTES, Selector, Tree
from netwrap._model.config import Config, differences
from netwrap._model.model import Model
from netwrap._storage import legacy
from netwrap._storage.fingerprint import Hasher, SharedData, fingerprint
from netwrap._storage.plain import SMALL_ARRAYS
from netwrap._utils.nested import leaves
from netwrap._utils.types import State

_Place = tuple[object, ...]  # the keys that lead to a leaf of a tree

_NUMBERS = (bool, int, float, complex)
_CPU = torch.device("cpu")

# The digests of the objects that a module begins with, so that each checkpoint need not build it.
_FIRST_DIGESTS: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def build_twin(model: Model, seed: int, device: torch.device | None = None) -> Model:
    """Build a model's components once more, as loading would."""
    runtime = model.runtime if device is None else replace(model.runtime, device=device)
    with seeds.preserved_generators(model.runtime.device):
        seeds.seed_globals(seed, model.runtime.device)
        return Model.build(model.config, runtime, copy.copy(model.task), model.schema, seed)


# --- Saving -------------------------------------------------------------------------------------


def find_stateful_objects(model: Model) -> tuple[Selector, list[str]]:
    """Return a test for the plain objects to store, and name what would not come back even so.

    Such an object is a fitted scaler, say, or a running mean in a class of the user's. A trial of
    loading into a twin shows whether its attributes bring it back.
    """
    module = model.components["module"]
    if _object_digests(model) <= _FIRST_DIGESTS.get(module, set()):
        return attributes.no_object, []
    try:
        twin = build_twin(model, model.progress.seed, _CPU)
    except Exception:  # a class that can be built only once
        return attributes.no_object, []
    first_digests = _object_digests(twin)
    _FIRST_DIGESTS[module] = first_digests

    def has_changed(value: object) -> bool:
        digest = content_digest(value)
        return digest is not None and digest not in first_digests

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
        saved = attributes.digests_of(part, content_digest)
        loaded = attributes.digests_of(other, content_digest)
        lost += attributes.lost_objects(saved, loaded, name)
    return has_changed, lost


def _object_digests(model: Model) -> set[str]:
    found: set[str] = set()

    def note(value: object) -> None:
        digest = content_digest(value)
        if digest is not None:
            found.add(digest)

    for part in model.components.values():
        attributes.digests_of(part, note)
    return found


def describe(model: Model, name: str, is_stateful: Selector) -> tuple[State, State]:
    """Return a component's `state_dict`, and its entry among the file's attributes."""
    weights = attributes.state_of(model.components[name], _numbers_digest, is_stateful)
    tree = weights.pop(ATTRIBUTES)
    return weights, {"tree": tree, "settings": _settings(model, name, Hasher)}


def hash_large_settings(state: State) -> None:
    """Store a hash for each setting with many numbers, such as pretrained embeddings."""
    for entry in state["attributes"].values():
        settings = entry["settings"]
        for name, value in settings.items():
            if sum(getattr(leaf, "nbytes", 0) for leaf in leaves(value)) > SMALL_ARRAYS:
                settings[name] = _digest(value, Hasher)


def _settings(model: Model, name: str, hasher: type[Hasher]) -> State:
    """Give each setting as a list of its value if a file can hold that, or else as a hash."""
    settings: State = {}
    for key, value in model.config.recipes[name].settings.items():
        if isinstance(value, nn.Module):  # its weights are in the `state_dict`
            continue
        if isinstance(value, np.number):
            value = value.item()
        settings[key] = [value] if _is_plain(value) else _digest(value, hasher)
    return settings


def _is_plain(value: object) -> bool:
    if type(value) is list or type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) is np.ndarray:
        return not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)


# --- Loading ------------------------------------------------------------------------------------


def restore(model: Model, name: str, state: State) -> list[str]:
    """Fill a component. Name the attributes that still differ, though its settings do not."""
    part = model.components[name]
    weights = copy.copy(state["components"].get(name, {}))
    built = state["built"].get(name, "")
    stored = state["attributes"].get(name)
    if not stored:
        attributes.load_state(part, weights, built)
        return []

    old_hasher = legacy.hasher_of_file(state)
    changed = _changed_settings(model, name, stored["settings"], old_hasher or Hasher)
    if changed:
        _drop_derived_arrays(model, name, stored, changed)
    weights[ATTRIBUTES] = stored["tree"]
    attributes.load_state(part, weights, built)
    if changed or not _differing(part, stored["tree"], name, old_hasher):
        return []

    # What two builds draw differently is no setting, so the saved value is the right one.
    with contextlib.suppress(Exception):  # a class that can be built only once
        twin = build_twin(model, state["progress"]["seed"], _CPU)
        built = attributes.without_random_values(built, model.built[name], twin.built[name])
        attributes.load_state(part, weights, built)
    return _differing(part, stored["tree"], name, old_hasher)


def _changed_settings(model: Model, name: str, stored: State, hasher: type[Hasher]) -> list[str]:
    def hashed(settings: State) -> dict[str, str]:
        return {k: x if isinstance(x, str) else _digest(x, hasher) for k, x in settings.items()}

    return differences(hashed(stored), hashed(_settings(model, name, hasher)))


def _differing(part: object, stored: Tree, name: str, old_hasher: type[Hasher] | None) -> list[str]:
    """Name the attributes in which a component is unlike its stored tree."""

    def digest(value: object) -> str | None:
        of_numbers = _numbers_digest(value)
        if of_numbers is None or old_hasher is None:
            return of_numbers
        return _digest(value, old_hasher)

    found = attributes.state_of(part, digest)[ATTRIBUTES]
    return list(attributes.differences(stored, found, name))


def _drop_derived_arrays(model: Model, name: str, stored: State, changed: list[str]) -> None:
    """Drop the stored arrays that merely follow from settings that are now given otherwise.

    Those are the ones that the stored settings build again, under another seed.
    """
    present = _array_digests(model, name)
    differing = {
        (place, digest)
        for place, digest in _arrays(stored["tree"])
        if place in present and present[place] != digest
    }
    if not differing:
        return
    config = _with_stored_settings(model.config, name, stored["settings"], changed)
    device = model.runtime.device
    # If the present code refuses the stored settings, all arrays count as state.
    with contextlib.suppress(Exception), seeds.preserved_generators(device):
        other_seed = model.progress.seed ^ 1
        seeds.seed_globals(other_seed, device)
        twin = Model.build(config, model.runtime, copy.copy(model.task), model.schema, 0)
        for place, _ in differing & _array_digests(twin, name).items():
            _, children = stored["tree"]
            for key in place[:-1]:
                _, children = children[key]
            children[place[-1]] = attributes.UNKNOWN


def _with_stored_settings(config: Config, name: str, stored: State, changed: list[str]) -> Config:
    """Give a component the settings that it was saved with, as far as the file holds them."""
    recipe = config.recipes[name]
    added = set(changed) - stored.keys()
    settings = {key: value for key, value in recipe.settings.items() if key not in added}
    for key, value in stored.items():
        if isinstance(value, list):  # or else it is a hash
            settings[key] = value[0]
    return replace(config, recipes={**config.recipes, name: replace(recipe, settings=settings)})


def _array_digests(model: Model, name: str) -> dict[_Place, str]:
    return dict(_arrays(attributes.state_of(model.components[name])[ATTRIBUTES]))


def _arrays(tree: Tree, place: _Place = ()) -> Iterator[tuple[_Place, str]]:
    """Yield the place and the digest of each array in a tree that is not among the weights."""
    kind, content = tree if isinstance(tree, tuple) else (None, tree)
    if isinstance(content, dict):
        for key, child in content.items():
            yield from _arrays(child, (*place, key))
    elif kind != "weight" and isinstance(content, torch.Tensor | np.ndarray):
        yield place, _digest(content, Hasher)


# --- Digests ------------------------------------------------------------------------------------


def _digest(value: object, hasher: type[Hasher]) -> str:
    try:
        return hasher(SharedData(), reads_code=False).fingerprint(value)
    except Exception:  # no object may keep a model from being saved
        return ""


def _numbers_digest(value: object) -> str | None:
    return content_digest(value, with_text=False)  # a path or a device may well differ


def content_digest(value: object, *, with_text: bool = True) -> str | None:
    """Hash the numbers, arrays and text in `value`; `None` if it has none.

    Code does not count, nor do the objects of other libraries, such as a transformers config, a
    tokenizer or a logger: they keep caches and notes, on which no result depends.
    """
    try:
        content = _content(value, with_text, set())
        return None if content is None else fingerprint(content, reads_code=False)
    except Exception:  # no object may keep a model from being saved
        return None


def _content(node: object, with_text: bool, entered: set[int]) -> object:
    """Reduce a value to its data, as nested lists of pairs."""
    if isinstance(node, np.generic):
        return _content(node.item(), with_text, entered)
    if isinstance(node, enum.Enum):
        return node.name
    if isinstance(node, _NUMBERS):
        return node
    if isinstance(node, str | bytes):
        return node if with_text else None
    if isinstance(node, torch.Tensor):
        return None if nn.parameter.is_lazy(node) else node.detach()
    if isinstance(node, np.ndarray) or sp.issparse(node) or is_frame(node):
        return node
    if generators.kind_of(node):
        return generators.state_of(node)
    if id(node) in entered:
        return None

    entered.add(id(node))
    pairs = []
    for key, child in _children(node):
        content = _content(child, with_text, entered)
        if content is not None:
            pairs.append((key, content))
    if isinstance(node, list | tuple | dict):  # but an object counts once, however it is reached
        entered.remove(id(node))
    return pairs or None


def _children(node: object) -> list[tuple[object, object]]:
    """List what a container or object holds, under keys and in an order that no process changes."""
    if isinstance(node, list | tuple | deque):
        return list(enumerate(node))
    if isinstance(node, set | frozenset):
        return [(key, True) for key in sorted(map(_stable_key, node))]
    if isinstance(node, nn.Module):
        return [*node.named_parameters(), *node.named_buffers()]
    if isinstance(node, dict):
        table = node
    elif attributes.holds_data(node):
        slots = inspect.getmembers_static(type(node), inspect.ismemberdescriptor)
        table = {name: getattr(node, name, None) for name, _ in slots}
        table.update(getattr(node, "__dict__", {}))
    else:
        return []
    pairs = [(_stable_key(key), child) for key, child in table.items()]
    return [*sorted(pairs, key=lambda pair: pair[0])]


def _stable_key(key: object) -> str:
    return repr(key) if type(key) in (str, *_NUMBERS) else str(content_digest(key))
