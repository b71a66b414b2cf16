"""Trains many small fits at once, as one batched model: a *pack*.

A step of a small net spends its time in Python and in torch's dispatch, not in arithmetic. A pack
pays that once for all of its *members*. It must give the nets that plain fits would give, up to
rounding. Whatever could break that raises `Unpackable`, and those fits train one by one.

A search or an ensemble makes a `Fit` of each net and its data, and calls `fit_many`. From there:

`fits.py`
    `Fit` holds a net and its data, and afterwards the fitted net or the error, and how it ran.
`scheduling.py`
    `fit_many` sets the fits up, lets them wait while memory lasts, and divides them into packs.
    Fits that differ only in `max_epochs` share one run. What no pack takes gets a plain `fit`.
`eligibility.py`
    Says what keeps a fit out of packs, gives the others a *kind* (only fits of one kind share a
    pack), and limits a pack's size.
`member.py`
    A `Member` is a fit that has been set up as usual. Its own `Trainer` begins, validates and ends
    each epoch, so the history and the callbacks work as always. The pack takes only the steps.
`training.py`, `pack.py`
    The training loop of a pack. In a step, each member gets a batch of its own rows.
`matrix.py`
    Each member's weights are a row of one matrix, and its parameters are views of that row. The
    optimizers step on whole rows.
`vmap.py`, `own_loss.py`
    The forward pass and the loss: the first member's code runs under `torch.vmap` on the tensors
    of all. An overridden loss sees only those attributes of the estimator on which all agree.
`functions.py`, `replacements.py`, `attention.py`
    Only torch functions that are known to be right under `vmap` may run. Some others are replaced.
`draws.py`, `dropout.py`, `numbers.py`
    Give each member the random numbers that its plain fit would draw, and its own dropout rate.
`replay.py`, `recorder.py`
    The forward and backward pass is recorded on the tape of `netwrap._capture`. Later steps replay
    its kernels, without `vmap`, autograd or the module's code.
`safeguards.py`
    The checks that the user's code does in a pack what it does alone: while modules are built,
    before the pack starts, at its first step, and at each epoch.
`callbacks.py`
    Watches users' callbacks: first in one fit that trains alone, and then in the pack.
"""
