"""The table estimators: one encoding, and an ensemble of nets that each hold out some rows.

`estimators.py`, `base.py`
    The two public classes, and their `fit` from top to bottom.
`splits.py`
    Which rows each member trains on and holds out.
`training.py`, `recipe.py`
    Training the members until the held-out loss, the clock or the user ends it.
`findings.py`
    What is learned afterwards from the held-out rows: `linear_path.py`, `intervals.py` (both on
    `ridge.py`), and the background rows of `explaining.py`.
`stacked.py`
    All members in one pass, for a few rows.
`display.py`
    What a notebook shows.
"""
