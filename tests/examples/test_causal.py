"""Causal language models. One test downloads DistilGPT-2 from Hugging Face."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from netwrap import NeuralNet

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
VOCABULARY, LENGTH, ROWS = 4000, 32, 100

# Prints the peak memory in MB of a fit that validates on ROWS rows, and then on ten times as many.
VALIDATE = f"""
import json, re, warnings
from pathlib import Path
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from netwrap import NeuralNet, NeuralNetClassifier

warnings.simplefilter("ignore")
config = GPT2Config(vocab_size={VOCABULARY}, n_embd=16, n_layer=1, n_head=2, use_cache=False)
module, X = GPT2LMHeadModel(config), torch.randint({VOCABULARY}, ({10 * ROWS}, {LENGTH}))
shared = dict(max_epochs=1, batch_size=8, device="cpu")
labels = dict(classes=range({VOCABULARY}), **shared)
own = dict(criterion="module", **shared)
scored = dict(scoring=lambda net, X, y: net.score(X, y))
nets = dict(
    own_loss=NeuralNet(module, **own),
    own_loss_scored=NeuralNet(module, **scored, **own),
    next_token=NeuralNet(module, **shared),
    next_token_scored=NeuralNet(module, **scored, **shared),
    classifier=NeuralNetClassifier(module, **labels),
    classifier_scored=NeuralNetClassifier(module, scoring="accuracy", **labels),
)

def peak(net, n_rows):
    inputs, y = (X, X) if net.criterion else (X[:, :-1], X[:, 1:])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    net.fit(inputs[:8], y[:8], X_val=inputs[:n_rows], y_val=y[:n_rows])
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1000

print(json.dumps({{k: [peak(net, n) for n in ({ROWS}, {10 * ROWS})] for k, net in nets.items()}}))
"""


def test_distilgpt2(tmp_path):
    script = runpy.run_path(str(ROOT / "examples" / "language_model.py"), run_name="__main__")
    net, module, valid = script["net"], script["module"], script["valid"]
    batch = script["DataCollatorForLanguageModeling"](script["tokenizer"], mlm=False)(valid)
    with torch.no_grad():
        before = module.eval()(**batch).loss.item()
        after = net.module_(**batch.to(net.module_.device)).loss.item()
    recorded = net.history_[-1, "valid_loss"]
    print(f"Own loss: {before:.4f} before, {after:.4f} after; valid_loss: {recorded:.4f}")
    assert recorded == pytest.approx(after, rel=1e-4) and after < before / 2

    old, new = module.state_dict(), net.module_.state_dict()
    assert {k for k in new if not new[k].cpu().equal(old[k])} == {k for k in new if "lora_" in k}

    net.save(tmp_path / "adapters.pt", frozen=False)
    assert (tmp_path / "adapters.pt").stat().st_size < 5e6
    loaded = NeuralNet(**net.get_params()).load(tmp_path / "adapters.pt")
    loaded.set_params(predict_batch_size=5)  # so that batches differ in their numbers of tokens
    assert -loaded.score(valid) == pytest.approx(after, rel=1e-4)


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_memory_of_validation_is_flat_at_ten_times_the_rows():
    # A fixed threshold makes malloc give freed tensors back, so that one fit hides no other's peak.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-c", VALIDATE]
    peaks = json.loads(subprocess.check_output(command, cwd=ROOT, env=env))
    print(peaks)
    logits = 9 * ROWS * LENGTH * VOCABULARY * 4 / 1e6  # of the added rows
    assert not {name: pair for name, pair in peaks.items() if pair[1] - pair[0] > logits / 20}
