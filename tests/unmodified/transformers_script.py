"""Tells the upper slices of a brain from the lower ones, with a small vision transformer and the `Trainer`."""

import sys

import numpy as np
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def run(fold, output_dir):
    set_seed(0)
    scans = np.load("slices.npz")
    sides = [], []
    for position, (image, slab) in enumerate(zip(scans["image"], scans["slab"], strict=True)):
        case = {"pixel_values": image[:, :, 8:104], "label": int(position >= len(scans["slab"]) / 2)}
        sides[int(slab % 2 == fold)].append(case)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = ViTForImageClassification(ViTConfig(image_size=96, num_channels=1, hidden_dropout_prob=0.1, **sizes))
    arguments = TrainingArguments(
        str(output_dir), num_train_epochs=15, learning_rate=2e-3, use_cpu=True, report_to="none"
    )
    trainer = Trainer(model, arguments, train_dataset=sides[0], eval_dataset=sides[1], compute_metrics=compute_metrics)
    trainer.train()
    return trainer.evaluate()


if __name__ == "__main__":
    print(run(int(sys.argv[1]), sys.argv[2]))
