"""Fine-tune DistilGPT-2 with LoRA, on a few dozen made-up sentences of a shipping forecast.

    pip install transformers peft
    python examples/language_model.py

The first run downloads about 350 MB from Hugging Face.
"""

import torch
from peft import LoraConfig, get_peft_model
from sklearn.model_selection import train_test_split
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from netwrap import NeuralNet

NAME = "distilbert/distilgpt2"

areas = ["Dover", "Fair Isle", "the Irish Sea", "Portland", "Malin", "the Bay of Biscay"]
winds = ["north", "south", "east", "west"]
skies = ["rain later", "fog at first, then good"]
texts = [f"Forecast for {a}: wind {w}, {s}." for a in areas for w in winds for s in skies]

tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
train, valid = train_test_split([tokenizer(text) for text in texts], random_state=0)

torch.manual_seed(0)  # for the adapters
lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
module = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)
net = NeuralNet(
    module,
    criterion="module",
    loader__collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    optimizer=torch.optim.AdamW,
    lr=3e-3,
    batch_size=6,
    max_epochs=4,
    random_state=0,
    verbose=1,
)
net.fit(train, X_val=valid)

prompt = tokenizer("Forecast for Plymouth:", return_tensors="pt").to(net.module_.device)
answer = net.module_.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(answer[0]))
