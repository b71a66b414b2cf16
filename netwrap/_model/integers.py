"""Finding the types in which a module takes whole numbers, by running it on the first rows."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.casts import Casts, are_whole, fields, tensors
from netwrap._data.schema import Schema
from netwrap._utils.nested import PerRow

_MOST_TRIALS = 64
_ABOUT_TYPES = re.compile(r"type|Long|indices|not implemented for")  # in torch's messages


def casts_for(module: nn.Module, input_dtype: str, schema: Schema) -> Casts:
    """Resolve `input_dtype`."""
    if input_dtype != "auto":
        return Casts(input_dtype)
    if schema.casts is not None:
        return Casts(*schema.casts)
    # The module has not run on rows, or is from a file of format 1, which holds no finding.
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    return Casts("index" if embeds and not schema.has_floats else "fields")


def find_casts(run: Callable[[Casts], Any], X: Any, *, must_run: bool) -> Casts | None:
    """Return the casts of `X` under which `run` works, or `None` if types do not decide that."""
    others = {key: rule for key, part in fields(X).items() if (rule := _other_rule(key, part))}
    if not others:
        return Casts()
    errors: list[tuple[Casts, str]] = []

    def works(casts: Casts) -> bool:
        try:
            run(casts)
        except Exception as error:  # a module refuses a type in its own way
            errors.append((casts, str(error)))
            return False
        return True

    with _Lookups() as lookups:
        is_plain = works(Casts())
    if is_plain:  # but ids are safer as int64, which neither rounds nor overflows
        has_integers = not all(x.is_floating_point() for x in tensors(X))
        return (
            Casts("index") if lookups.seen and has_integers and works(Casts("index")) else Casts()
        )
    for casts in itertools.islice(_candidates(others), _MOST_TRIALS):
        if works(casts):
            for key in list(casts.by_field) if len(casts.by_field) > 1 else ():
                fewer = Casts("index", {k: v for k, v in casts.by_field.items() if k != key})
                casts = fewer if works(fewer) else casts
            return casts
    # Under the right types, a module that fails for another reason shows that reason.
    further = next((casts for casts, text in errors if not _ABOUT_TYPES.search(text)), None)
    messages = list(dict.fromkeys(text for _, text in errors))
    if must_run and further is None and len(messages) > 1:
        raise ValueError(
            "The module takes X neither as floats nor as integers, and input_dtype gives a tensor "
            "one type. In forward, call .long() on the columns of ids and .float() on the others, "
            f"or pass the two kinds as fields of a dict. The errors were: {messages[:2]}"
        )
    return None if further == Casts() else further


def _other_rule(key: Any, part: Any) -> str | None:
    """Name the rule that gives a field its other type, if that loses nothing."""
    found = [] if isinstance(part, PerRow) else tensors(part)  # a detector judges its own images
    floats = [x for x in found if x.is_floating_point()]
    if len(floats) < len(found):
        return "codes" if key is None and len(found) == 1 else "float"
    return "codes" if floats and all(map(are_whole, floats)) else None


def _candidates(others: dict[Any, str]) -> Iterator[Casts]:
    """Give the other type to no field, to all, to one, to all but one, and so on."""
    sizes = sorted(range(len(others) + 1), key=lambda size: min(size, len(others) - size))
    for size in [1] if others == {None: "codes"} else sizes:
        for chosen in itertools.combinations(others.items(), size):
            yield Casts("index", dict(chosen))


class _Lookups(TorchFunctionMode):
    """Notes whether the code inside it looks up embeddings."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func in (F.embedding, F.embedding_bag, torch.embedding)
        return func(*args, **(kwargs or {}))
