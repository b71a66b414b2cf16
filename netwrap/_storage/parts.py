"""One component in a file: what comes back, and what the loading estimator's settings decide."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._model import attributes, seeds
from netwrap._model.attributes import ATTRIBUTES
from netwrap._model.config import differences
from netwrap._model.model import Model
from netwrap._storage import contents, objects
from netwrap._storage.fingerprint import fingerprint
from netwrap._storage.plain import SMALL_ARRAYS
from netwrap._utils.nested import leaves

State = dict[str, Any]
Place = tuple[Any, ...]  # the keys that lead to a leaf of a tree


def describe(model: Model, name: str, enters: objects.Selector) -> tuple[State, State]:
    """Return a component's `state_dict`, and its entry among the file's attributes."""
    weights = attributes.state_of(model.components[name], _numbers_digest, enters)
    return weights, {"tree": weights.pop(ATTRIBUTES), "settings": _settings(model, name)}


def restore(model: Model, name: str, state: State) -> list[str]:
    """Fill a component. Name the attributes that still differ, though its settings do not."""
    part, stored = model.components[name], state["attributes"].get(name)
    weights = copy.copy(state["components"].get(name, {}))
    changed = stored and differences(
        *(
            {k: x if isinstance(x, str) else _digest(x) for k, x in each.items()}
            for each in (stored["settings"], _settings(model, name))
        )
    )
    if changed:
        _leave_settings_out(model, name, stored, changed)
    weights[ATTRIBUTES] = stored and stored["tree"]
    attributes.load_state(part, weights, state["built"].get(name, ""))
    if changed or not stored or not _differing(part, stored["tree"], name):
        return []
    # What two builds draw differently is no setting, so the saved value is the right one.
    with contextlib.suppress(Exception):  # a class may be one that can be built only once
        twin = objects.built_again(model, state["progress"]["seed"], torch.device("cpu"))
        built = attributes.without_chance(state["built"][name], model.built[name], twin.built[name])
        attributes.load_state(part, weights, built)
    return _differing(part, stored["tree"], name)


def _differing(part: Any, stored: Any, name: str) -> list[str]:
    def by(digest: attributes.Digest) -> list[str]:
        found = attributes.state_of(part, digest)[ATTRIBUTES]
        return list(attributes.differences(stored, found, name))

    def digest_of_2(value: Any) -> str | None:
        return _numbers_digest(value) and _digest(value)

    differing = by(_numbers_digest)
    if not differing:
        return []
    in_format_2 = by(digest_of_2)
    return [path for path in differing if path in in_format_2]


def _numbers_digest(value: Any) -> str | None:
    return contents.digest(value, with_text=False)


def hash_large_settings(state: State) -> None:
    """Store a hash for each setting with many numbers, such as pretrained embeddings."""
    for settings in (entry["settings"] for entry in state["attributes"].values()):
        for name, value in settings.items():
            if sum(getattr(x, "nbytes", 0) for x in leaves(value)) > SMALL_ARRAYS:
                settings[name] = _digest(value)


def _settings(model: Model, name: str) -> State:
    """Give each setting as a list of its value if a file can hold that, or else as a hash."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple):
            return all(map(is_plain, value))
        if type(value) is np.ndarray:
            return not value.dtype.hasobject
        return value is None or type(value) in (bool, int, float, str, torch.Tensor)

    given = model.config.recipes[name].settings.items()
    values = {
        k: x.item() if isinstance(x, np.number) else x
        for k, x in given
        if not isinstance(x, nn.Module)
    }
    return {k: [x] if is_plain(x) else _digest(x) for k, x in values.items()}


def _leave_settings_out(model: Model, name: str, stored: State, changed: list[str]) -> None:
    """Drop the stored arrays that merely follow from settings that are now given otherwise.

    Those are the ones that the stored settings build again, under another seed.
    """

    def digests(model: Model) -> dict[Place, str]:
        return dict(_arrays(attributes.state_of(model.components[name])[ATTRIBUTES]))

    own = digests(model)
    differing = {(at, x) for at, x in _arrays(stored["tree"]) if own.get(at, x) != x}
    if not differing:
        return
    config, runtime, recipe = model.config, model.runtime, model.config.recipes[name]
    settings = {
        k: x for k, x in recipe.settings.items() if k in stored["settings"] or k not in changed
    }
    settings |= {k: x[0] for k, x in stored["settings"].items() if isinstance(x, list)}
    config = replace(config, recipes={**config.recipes, name: replace(recipe, settings=settings)})
    # If the present code refuses the stored settings, all arrays count as state.
    with contextlib.suppress(Exception), seeds.preserved_generators(runtime.device):
        seeds.seed_globals(model.progress.seed ^ 1, runtime.device)
        twin = Model.build(config, runtime, copy.copy(model.task), model.schema, 0)
        for (*keys, last), _ in differing & digests(twin).items():
            node = stored["tree"]
            for key in keys:
                node = node[1][key]
            node[1][last] = attributes.UNKNOWN


def _arrays(tree: Any, at: Place = ()) -> Iterator[tuple[Place, str]]:
    kind, content = tree if isinstance(tree, tuple) else (None, tree)
    if isinstance(content, dict):
        for key, item in content.items():
            yield from _arrays(item, (*at, key))
    elif kind != "weight" and isinstance(content, torch.Tensor | np.ndarray):
        yield at, _digest(content)


def _digest(value: Any) -> str:
    try:
        return fingerprint(value, "names", as_before=True)  # stored files hold these
    except Exception:  # no object may keep a model from being saved
        return ""
