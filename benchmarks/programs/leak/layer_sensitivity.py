"""Distances between GPT-2 hidden states go into a small table made beforehand, which takes on each one's graph.

After: https://github.com/huggingface/transformers/issues/2595
Verdict: leak
Names: shifts
"""

import torch
from transformers import GPT2Config, GPT2Model

LAYERS, SENTENCES, LENGTH = 3, 170, 20

model = GPT2Model(GPT2Config(n_layer=LAYERS, n_embd=128, n_head=4, n_positions=64)).eval()
corpus = torch.randint(1, 50000, (SENTENCES, LENGTH))


def final_states(tokens):
    output = model(tokens[None], output_hidden_states=True, use_cache=False)  # made here
    return torch.stack([layer[0, -1] for layer in output.hidden_states])


shifts = torch.zeros(SENTENCES, LAYERS + 1)
for row, sentence in enumerate(corpus):
    corrupted = sentence.clone()
    corrupted[row % LENGTH] = 0
    shifts[row] = (final_states(sentence) - final_states(corrupted)).norm(dim=1)

print("mean shift by layer:", shifts.mean(0).tolist())
