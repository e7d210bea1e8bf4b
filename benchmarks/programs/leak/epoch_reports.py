"""A MONAI evaluator's outputs are put in each epoch's report, and the reports are kept for a final curve.

After: https://github.com/microsoft/InnerEye-DeepLearning/pull/209
Verdict: leak
Names: reports | .outputs
"""

from dataclasses import dataclass, field

import torch
from ignite.engine import Events
from monai.data import DataLoader
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.losses import DiceLoss
from monai.networks.nets import UNet


@dataclass
class Report:
    epoch: int
    outputs: list = field(default_factory=list)


def cases(count, side):
    shape = (1, side, side, side)
    return DataLoader([{"image": torch.rand(shape), "label": torch.randint(6, shape)} for _ in range(count)])


net = UNet(3, 1, 6, channels=(4, 8, 16), strides=(2, 2))
dice = DiceLoss(to_onehot_y=True, softmax=True)
trainer = SupervisedTrainer("cpu", 18, cases(6, 32), net, torch.optim.Adam(net.parameters()), dice)
evaluator = SupervisedEvaluator("cpu", cases(3, 64), net)
reports = []


@trainer.on(Events.EPOCH_COMPLETED)
def validate(engine):
    reports.append(Report(engine.state.epoch))
    evaluator.run()


@evaluator.on(Events.ITERATION_COMPLETED)
def collect(engine):
    reports[-1].outputs.extend(case["pred"].softmax(0) for case in engine.state.output)  # made here


trainer.run()
print([(report.epoch, round(float(report.outputs[0][0].mean()), 3)) for report in reports])
