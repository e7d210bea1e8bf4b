"""A Lightning model's AUROC keeps an epoch's predictions, and is reset after each.

After: https://github.com/Lightning-AI/pytorch-lightning/issues/5733
Verdict: steady
"""

import pytorch_lightning as pl
import torch
from torchmetrics.classification import BinaryAUROC


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.auroc = torch.nn.Linear(4, 50_000), BinaryAUROC(validate_args=False)

    def training_step(self, batch, index):
        scores = self.layer(batch).sigmoid()
        self.auroc.update(scores.detach(), (scores > 0.5).long())
        return scores.mean()

    def on_train_epoch_end(self):
        self.auroc.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


trainer = pl.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.rand(320, 4), batch_size=4))
