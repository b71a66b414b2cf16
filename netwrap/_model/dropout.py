"""Monte Carlo dropout: a module in eval mode, with its dropout calls switched on."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.graphs import is_graph
from netwrap._model.inference import call

_BY_KEYWORD = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
_BY_KEYWORD += (F.feature_alpha_dropout, F.multi_head_attention_forward)  # type: ignore[assignment]
# In these, the flag for training follows the rate.
_BY_POSITION = (torch.dropout, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class WithDropout(nn.Module):
    """Leaves every layer's mode alone, so that nothing but dropout differs from a prediction."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.training = module, False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_on_graph = len(args) == 1 and is_graph(args[0])  # which goes by the module's signature
        with _Dropping() as dropping:
            output = call(self.module, args[0]) if is_on_graph else self.module(*args, **kwargs)
        if not dropping.seen:
            raise ValueError(
                "dropout=True would change nothing: in eval mode, the module calls no dropout "
                "with a rate above 0. Give it nn.Dropout or F.dropout(x, p, self.training); for "
                "the built-in MLP, set module__dropout."
            )
        return output


class _Dropping(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BY_KEYWORD:
            self.seen |= bool(kwargs["p"] if "p" in kwargs else args[10])
            kwargs = {**kwargs, "training": True}
        elif func in _BY_POSITION:
            rate = next((i for i, value in enumerate(args) if type(value) is float), None)
            if rate is not None and args[rate]:
                self.seen, kwargs = True, {k: v for k, v in kwargs.items() if k != "train"}
                args = (*args[: rate + 1], True, *args[rate + 2 :])
        return func(*args, **kwargs)
