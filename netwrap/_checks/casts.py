"""Finding the types in which a module takes whole numbers, by running it on a few rows."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from netwrap._checks.watching import WatchCalls
from netwrap._data.casts import Casts, are_whole, fields, tensors
from netwrap._utils.nested import PerRow

_MOST_TRIALS = 64
_ABOUT_TYPES = re.compile(r"type|Long|indices|not implemented for")  # in torch's messages
_LOOKUPS = {"embedding", "embedding_bag"}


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

    called: set[str] = set()
    with WatchCalls(lambda call: called.add(call.name)):
        is_plain = works(Casts())
    if is_plain:  # but ids are safer as int64, which neither rounds nor overflows
        has_integers = not all(x.is_floating_point() for x in tensors(X))
        if called & _LOOKUPS and has_integers and works(Casts("index")):
            return Casts("index")
        return Casts()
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
    """Yield the sets of fields that could get their other type, the likeliest first.

    Those are no field, all fields, a single one, all but one, and so on.
    """
    sizes = sorted(range(len(others) + 1), key=lambda size: min(size, len(others) - size))
    for size in [1] if others == {None: "codes"} else sizes:
        for chosen in itertools.combinations(others.items(), size):
            yield Casts("index", dict(chosen))
