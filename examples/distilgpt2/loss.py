"""Prints the loss of each model folder on text that neither the training nor its evaluations saw."""

import sys

import torch
from text import splits
from transformers import AutoModelForCausalLM, AutoTokenizer

for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor([row["input_ids"] for row in splits(AutoTokenizer.from_pretrained(folder))["test"]])
    with torch.no_grad():
        loss = torch.stack([model(batch, labels=batch).loss for batch in tokens.split(2)]).mean()
    print(f"{loss:.4f}  {folder}")
