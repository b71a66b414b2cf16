"""Fine-tune DistilBERT's last layer and a new head, on a few dozen made-up reviews.

    pip install transformers
    python examples/fine_tune.py

The first run downloads about 270 MB from Hugging Face.
"""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Freeze

NAME = "distilbert/distilbert-base-uncased"

tokenizer = AutoTokenizer.from_pretrained(NAME)


def reviews(subjects, praise, blame):
    verdicts = dict.fromkeys(praise, "positive") | dict.fromkeys(blame, "negative")
    texts = [f"The {subject} was {verdict}." for subject in subjects for verdict in verdicts]
    return tokenizer(texts, padding=True, return_tensors="pt"), [*verdicts.values()] * len(subjects)


X, y = reviews(
    ["film", "food", "hotel room", "service"],
    praise=["wonderful", "really good", "a delight", "excellent", "lovely", "great"],
    blame=["terrible", "really bad", "a disaster", "awful", "boring", "poor"],
)
# No subject or verdict here is in the training text: only pretraining can tell them apart.
X_test, y_test = reviews(
    ["book", "concert"],
    praise=["fantastic", "superb", "amazing", "brilliant"],
    blame=["horrible", "dreadful", "disappointing", "useless"],
)

torch.manual_seed(0)  # for the new head
module = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
net = NeuralNetClassifier(
    module,
    optimizer=torch.optim.AdamW,
    lr=1e-4,
    param_groups=[("*classifier.*", {"lr": 1e-3})],
    callbacks=[Freeze(["distilbert.embeddings.*", "distilbert.transformer.layer.[0-4].*"])],
    precision="bf16-mixed",
    batch_size=16,
    max_epochs=6,
    random_state=0,
    verbose=1,
)
net.fit(X, y)
print(f"Accuracy on new reviews: {net.score(X_test, y_test):.2f}")
