"""A small language model has a huge vocabulary, and the logits of its first batch and their loss do not fit.

After: https://github.com/EvolvingLMMs-Lab/LongVA/pull/19
Verdict: too_big
Memory: 900MiB
"""

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

config = Qwen2Config(
    vocab_size=150_000,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
model = Qwen2ForCausalLM(config).train()
optimizer = torch.optim.AdamW(model.parameters(), 2e-5)

for step in range(3):
    tokens = torch.randint(config.vocab_size, (2, 240))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
