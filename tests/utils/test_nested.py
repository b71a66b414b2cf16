import collections
import dataclasses
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from netwrap import to_device

One = collections.namedtuple("One", "a")
Three = collections.namedtuple("Three", "a b c")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Wrapped(collections.abc.MutableMapping):
    """A mapping whose shallow copy would share its contents."""

    def __init__(self, contents):
        self.contents = dict(contents)

    def __getitem__(self, key):
        return self.contents[key]

    def __setitem__(self, key, value):
        self.contents[key] = value

    def __delitem__(self, key):
        del self.contents[key]

    def __iter__(self):
        return iter(self.contents)

    def __len__(self):
        return len(self.contents)


MAPPINGS = [
    dict,
    collections.OrderedDict,
    collections.UserDict,
    types.MappingProxyType,
    Wrapped,
    lambda contents: collections.defaultdict(list, contents),
]
nests = st.recursive(
    st.sampled_from([None, "text", 3, int]) | st.builds(lambda: torch.ones(2)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.builds(One, inner)
        | st.builds(Three, inner, inner, inner)
        | st.builds(Frozen, inner)
        | st.builds(lambda kind, value: kind({"key": value}), st.sampled_from(MAPPINGS), inner)
    ),
)


def assert_moved(before, after):
    assert type(after) is type(before)
    if isinstance(before, torch.Tensor):
        assert before.is_cpu and after.is_meta
    elif isinstance(before, list | tuple):
        for pair in zip(before, after, strict=True):
            assert_moved(*pair)
    elif isinstance(before, collections.abc.Mapping):
        assert_moved(before["key"], after["key"])
    elif isinstance(before, Frozen):
        assert_moved(before.value, after.value)
    else:
        assert after is before


@given(nests)
def test_any_nesting_moves_and_keeps_its_types(data):
    assert_moved(data, to_device(data, "meta"))
    assert to_device(data, None) is data


@pytest.mark.parametrize("kind", MAPPINGS)
def test_mappings(kind):
    data = kind({"key": Three(torch.ones(1), One(torch.ones(1)), Frozen(torch.ones(1)))})
    assert_moved(data, to_device(data, "meta"))


def test_modules_packed_sequences_and_objects_with_to():
    class Graph:
        def to(self, device):
            return f"on {device}"

    packed = pack_sequence([torch.ones(2), torch.ones(1)])
    module, packed, graph = to_device([torch.nn.Linear(1, 1), packed, Graph()], "meta")
    assert module.weight.is_meta and graph == "on meta"
    assert packed.data.is_meta and packed.batch_sizes.is_cpu


def test_cycles_and_depth_are_refused_but_sharing_is_not():
    cycle = []
    cycle.append({"again": cycle})
    with pytest.raises(ValueError, match="cycle"):
        to_device(cycle, "meta")
    shared = torch.ones(1)
    for _ in range(100):
        shared = [shared, shared]  # 2**100 paths
    assert isinstance(to_device(shared, "meta"), list)
    with pytest.raises(ValueError, match="more than 100"):
        to_device([shared], "meta")
