"""Cheaper ways to compute what some of torch's functions compute, for small tensors on a CPU.

`mode.py` puts them in the place of torch's while a training loss runs. That happens above autograd,
in ordinary steps as in recorded ones. So a fit gives the same bits whether or not its steps are
replayed, and neither a callback nor a resume changes them.

Each replacement takes the arguments of the function that it replaces. It returns `None` for a call
that it leaves to torch, and otherwise a result with the shape and strides of torch's.
"""
