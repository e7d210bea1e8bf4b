"""A transformers Trainer gathers all logits of a long evaluation.

After: https://github.com/huggingface/transformers/issues/12878
Verdict: leak
Names: all_preds
Memory: 1200MiB
"""

import tempfile

import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(16, 8000)

    def forward(self, tokens, labels):
        logits = self.table(tokens)
        return {"loss": logits.square().mean(), "logits": logits}


rows = [{"tokens": torch.arange(16), "labels": torch.arange(16)}] * 4000
with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, max_steps=20, save_strategy="no", disable_tqdm=True, eval_do_concat_batches=False
    )
    trainer = transformers.Trainer(Model(), arguments, train_dataset=rows, compute_metrics=lambda pair: {})
    trainer.train()
    trainer.evaluate(rows)
