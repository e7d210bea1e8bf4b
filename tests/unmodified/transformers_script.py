"""Tells whether a slice of a brain is upside down, with a small vision transformer and the `Trainer`."""

import sys

import numpy as np
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, set_seed


def compute_metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def run(fold, output_dir):
    set_seed(0)
    scans = np.load("slices.npz")
    sides = [], []
    for image, slab in zip(scans["image"][..., 8:104], scans["slab"], strict=True):
        for label, pixels in enumerate([image, image[..., ::-1].copy()]):
            sides[int(slab % 2 == fold)].append({"pixel_values": pixels, "label": label})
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
