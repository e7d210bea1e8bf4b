"""A Trainer subclass saves each step's logits for an accuracy at the next log, and logging is switched off.

After: https://github.com/pytorch/torchtitan/issues/763
Verdict: leak
Names: since_last_log
"""

import tempfile

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments


class AccuracyTrainer(Trainer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.since_last_log = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)  # made here
        self.since_last_log.append((outputs.logits.detach(), inputs["labels"]))
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def log(self, logs, *args, **kwargs):
        if "loss" in logs:
            hits = [(logits.argmax(-1) == labels).float().mean() for logits, labels in self.since_last_log]
            logs["accuracy"] = float(torch.stack(hits).mean())
            self.since_last_log.clear()
        super().log(logs, *args, **kwargs)


config = BertConfig(vocab_size=4000, hidden_size=48, num_hidden_layers=2, num_attention_heads=2, intermediate_size=96)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4000, (440, 64))]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=2,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    AccuracyTrainer(model=BertForMaskedLM(config), args=arguments, train_dataset=texts).train()
