import operator
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from netwrap._utils.accumulators import Accumulator, Collector, WeightedMean

SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=8)


@given(st.lists(st.integers(-9, 9), min_size=1))
def test_accumulator_folds_numbers_from_the_left(values):
    difference = Accumulator(operator.sub)
    for value in values:
        difference.update(value)
    assert difference.compute() == (values[0] - sum(values[1:]), len(values))


@given(SIZES)
def test_accumulator_counts_the_rows_of_tensors(sizes):
    rows, joined = torch.arange(2.0 * sum(sizes)).view(-1, 2), Accumulator(lambda *x: torch.cat(x))
    for part in rows.split([0, *sizes]):
        joined.update(part)
    value, n_rows = joined.compute()
    assert torch.equal(value, rows) and n_rows == sum(sizes)


def test_an_op_in_place_changes_neither_inputs_nor_earlier_results():
    first, total = torch.ones(2, requires_grad=True), Accumulator(torch.Tensor.add_)
    total.update(first)
    before, _ = total.compute()
    total.update(first * 2)
    assert first.tolist() == before.tolist() == [1, 1]
    assert total.compute()[0].tolist() == [3, 3] and not total.compute()[0].requires_grad


def test_accumulator_device_and_reset():
    total = Accumulator(torch.add, device="meta")
    total.update(torch.ones(3))
    assert total.compute()[0].is_meta
    total.reset()
    with pytest.raises(ValueError, match="empty"):
        total.compute()


@pytest.mark.parametrize("value", ["1", None, [1.0], np.ones(2), {"a": 1}])
def test_accumulator_refuses_other_values(value):
    with pytest.raises(TypeError, match=f"numbers or tensors, got {type(value).__name__}"):
        Accumulator(max).update(value)


def test_accumulator_refuses_bad_arguments():
    with pytest.raises(TypeError, match="op must be a function"):
        Accumulator("sum")
    for n_rows in (-1, 1.5, "2"):
        with pytest.raises(ValueError, match="n_rows must be"):
            Accumulator(max).update(1, n_rows)


class Remote(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, Remote])
@pytest.mark.parametrize("count", [1, 256, 700])
def test_weighted_mean(count, kind):
    values, shares = np.random.default_rng(0).random((2, count))
    mean, buffer = WeightedMean(), torch.zeros((), dtype=torch.float64).as_subclass(kind)
    for index, (value, share) in enumerate(zip(values, shares, strict=True)):
        mean.update(buffer.fill_(value), torch.tensor(share) if index % 2 else share)
    assert mean.compute() == mean.compute() == pytest.approx(np.average(values, weights=shares))


Pair = namedtuple("Pair", "first rest")


@given(SIZES)
def test_collector_joins_nested_batches(sizes):
    rows, collector = torch.arange(sum(sizes)), Collector()
    for part in rows.clone().split(sizes):
        collector.update(Pair(part, {"twice": 2 * part, "nothing": None}), len(part))
        part.zero_()
    joined = collector.compute()
    assert torch.equal(joined.first, rows) and torch.equal(joined.rest["twice"], 2 * rows)
    assert joined.rest["nothing"] is None


def test_collector_joins_once(monkeypatch):
    joins, cat, collector = [], torch.cat, Collector()
    monkeypatch.setattr(torch, "cat", lambda parts: joins.append(len(parts)) or cat(parts))
    for _ in range(500):
        collector.update(torch.ones(2), 2)
    assert len(collector.compute()) == 1000 and joins == [500]
