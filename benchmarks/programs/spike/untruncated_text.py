"""Batches are padded to their longest text, and one text in the data was never truncated.

After: https://github.com/artidoro/qlora/issues/225
Verdict: spike
Memory: 1100MiB
"""

import random

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification


def collate(texts):
    ids = pad_sequence(texts, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids[:, 0] % 2}


random.seed(0)
lengths = [random.randint(40, 96) for _ in range(1600)]
lengths[1357] = 1500
texts = [torch.randint(1, 2000, (length,)) for length in lengths]

config = BertConfig(
    vocab_size=2000,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=2048,
    attn_implementation="eager",
)
bert = BertForSequenceClassification(config).train()
optimizer = torch.optim.AdamW(bert.parameters(), 1e-4)
for batch in DataLoader(texts, batch_size=8, collate_fn=collate):
    bert(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
