"""The benchmark `tables`, on the tables that the recipe was tuned on."""

from benchmarks import tables
from benchmarks.public_tables import TUNED_ON


def lines():
    return tables.lines(TUNED_ON)
