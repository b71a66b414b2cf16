"""Names for values whose type only the user's code decides.

Everything else has a real type, or is an `object` that the code narrows before it uses it.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

# An argument of `fit` or `predict` as the user passes it: an array, a frame of any library, a
# sparse matrix, a list, a dict, a dataset or a loader.
UserData: TypeAlias = Any

# A tensor or an array, or tuples, lists, dicts and dataclasses of them: what a module takes and
# returns.
Nested: TypeAlias = Any

# Parameters by name, as `get_params` returns them.
Params: TypeAlias = Mapping[str, Any]

# What a `state_dict` returns, and what files and pickles hold.
State: TypeAlias = dict[str, Any]
