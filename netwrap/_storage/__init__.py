"""The stored form of a fitted net: files, pickles and older formats."""
