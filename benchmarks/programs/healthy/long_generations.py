"""Each call of generate builds up an attention cache and scores token by token, and drops them when it returns.

After: https://github.com/huggingface/transformers/pull/30536
Verdict: steady
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def confidence(llama, prompts):
    out = llama.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        min_new_tokens=64,
        max_new_tokens=64,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    return sum(scores.softmax(1).amax(1).mean().item() for scores in out.scores) / len(out.scores)


config = LlamaConfig(
    vocab_size=16000, hidden_size=64, intermediate_size=128, num_hidden_layers=3, num_attention_heads=4
)
llama = LlamaForCausalLM(config).eval()
results = {f"set {n}": confidence(llama, torch.randint(3, 16000, (32, 24))) for n in range(8)}
print(results)
