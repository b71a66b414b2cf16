"""Datasets that several test files share."""

from torch.utils import data as td

COLUMNS = list("abcde")


class Pairs(td.Dataset):
    def __init__(self, *fields):
        self.fields = fields

    def __len__(self):
        return len(self.fields[0])

    def __getitem__(self, row):
        return tuple(field[row] for field in self.fields)


class Stream(td.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)
