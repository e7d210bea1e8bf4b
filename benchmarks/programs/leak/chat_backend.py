"""A chat backend keeps the attention cache of every conversation, and nobody ever says goodbye.

After: https://github.com/sgl-project/sglang/pull/28891
Verdict: leak
Names: open_chats
"""

from dataclasses import dataclass, field

import torch
from transformers import GPT2Config, GPT2LMHeadModel


@dataclass
class Chat:
    past: object = None
    turns: int = 0


@dataclass
class Backend:
    lm: GPT2LMHeadModel
    open_chats: dict = field(default_factory=dict)

    @torch.no_grad()
    def reply(self, user: str, tokens: torch.Tensor) -> int:
        chat = self.open_chats.setdefault(user, Chat())
        out = self.lm(tokens, past_key_values=chat.past, use_cache=True)  # made here
        chat.past, chat.turns = out.past_key_values, chat.turns + 1
        return int(out.logits[0, -1].argmax())

    def goodbye(self, user: str) -> None:
        del self.open_chats[user]


config = GPT2Config(vocab_size=500, n_embd=128, n_layer=6, n_head=4, bos_token_id=0, eos_token_id=0)
backend = Backend(GPT2LMHeadModel(config).eval())
for visitor in range(220):
    for length in (192, 48):
        backend.reply(f"user-{visitor}", torch.randint(500, (1, length)))
