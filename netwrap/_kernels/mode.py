"""Putting the cheaper kernels in the place of torch's, on one thread and for one loss."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._kernels import attention, dropout, recurrent, softmax

Replacements = Mapping[object, Callable[..., object]]

_FOR_ALL: Replacements = {
    F.dropout: dropout.dropout,
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    F.multi_head_attention_forward: attention.multi_head_attention,
    **dict.fromkeys([F.softmax, torch.softmax, Tensor.softmax], softmax.softmax),
    **dict.fromkeys([F.log_softmax, torch.log_softmax, Tensor.log_softmax], softmax.log_softmax),
    F.cross_entropy: softmax.cross_entropy,
}
# Both draw the same random numbers, so that a fit can change from one to the other.
FOR_KERNELS: Replacements = {**_FOR_ALL, torch.gru: recurrent.gru, torch.lstm: recurrent.lstm}
FOR_COMPILER: Replacements = {
    **_FOR_ALL,
    torch.gru: recurrent.gru_by_formula,
    torch.lstm: recurrent.lstm_by_formula,
}


class CheaperKernels(TorchFunctionMode):
    """Offers each call of a torch function to its replacement, if it has one."""

    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self._replacements = replacements
        self.is_used = False  # whether a function that has a replacement was called

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # inside a part that the user has compiled
            return func(*args, **kwargs)
        replacement = self._replacements.get(func)
        result = None
        if replacement is not None:
            self.is_used = True
            # torch knows rarer spellings of the arguments, and has its own errors for wrong ones.
            with contextlib.suppress(TypeError, RuntimeError):
                result = replacement(*args, **kwargs)
        return func(*args, **kwargs) if result is None else result
