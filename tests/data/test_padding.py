import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from netwrap import NeuralNet, pad_sequences
from tests.model.test_module_loss import gpt

pytestmark = [pytest.mark.cpu, pytest.mark.xdist_group("transformers")]

# In batches of two, the first two are padded alike.
ROWS = [list(range(5, 5 + length)) for length in (3, 4, 4, 2, 7, 1, 2, 5, 3)]


def collator(side):
    from transformers import BertTokenizer, DataCollatorForLanguageModeling

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmno"]
    tokenizer = BertTokenizer({word: i for i, word in enumerate(words)}, padding_side=side)
    return DataCollatorForLanguageModeling(tokenizer, mlm=False)


@pytest.mark.parametrize("form", ["lists", "loader", "right", "left"])
def test_a_language_model_predicts_each_row_in_its_own_length(form):
    module = gpt()
    module.transformer.wpe.weight.data.zero_()  # so padding in front shifts nothing
    net = NeuralNet(module, criterion="module", batch_size=2, max_epochs=1, lr=0.0)
    if form == "lists":
        X = ROWS
        net.set_params(loader__collate_fn=pad_sequences).fit(X, X)
    elif form == "loader":
        X = DataLoader([(row, row) for row in ROWS], 2, shuffle=True, collate_fn=pad_sequences)
        net.fit(X)
    else:
        X = [{"input_ids": row} for row in ROWS]
        net.set_params(loader__collate_fn=collator(form)).fit(X)
    expected = [net.module_(torch.tensor([row])).logits[0].detach() for row in ROWS]
    torch.testing.assert_close(net.forward(X).logits, expected)
    for found, row in zip(net.predict(X).logits, expected, strict=True):
        np.testing.assert_allclose(found, row, atol=1e-5, strict=True)


class Tokens(nn.Embedding):
    def forward(self, ids):
        vectors = super().forward(ids)
        return {"all": vectors, "sum": vectors.sum(1), "pairs": vectors[:, 1:]}


def test_only_an_output_for_each_position_is_cut_and_only_where_the_padding_is_known():
    net = NeuralNet(Tokens(20, 3, padding_idx=0), batch_size=2, loader__collate_fn=pad_sequences)
    found = net.initialize().predict(ROWS)
    assert [len(row) for row in found["all"]] == list(map(len, ROWS))
    assert [len(row) for row in found["pairs"]] == [3, 3, 3, 3, 6, 6, 4, 4, 2]
    table = net.module_.weight.detach().numpy()
    np.testing.assert_allclose(found["sum"], [table[row].sum(0) for row in ROWS], atol=1e-5)

    net.set_params(loader__collate_fn=lambda rows: pad_sequences(rows).flip(1)).initialize()
    assert [len(row) for row in net.predict(ROWS)["all"]] == [4, 4, 4, 4, 7, 7, 5, 5, 3]


def test_an_output_whose_shape_follows_the_batch_is_still_refused():
    class Similarity(nn.Linear):
        def forward(self, X):
            return super().forward(X) @ X.T

    dataset = torch.utils.data.TensorDataset(torch.randn(5, 2))
    with pytest.raises(ValueError, match="cannot be joined"):
        NeuralNet(Similarity(2, 2), batch_size=3).initialize().predict(dataset)
