"""The names that documented examples leave to their readers. An example gets those that it mentions.

Each is the source of a few statements, so that an example imports no more than it would for a reader.
"""

NAMES = {
    **{
        name: f"from foldrunner import {name}"
        for name in ("Command", "Search", "Slurm", "compare_runs", "current_trial", "load_run", "run_folds")
    },
    **{name: f"from foldrunner.splitters import {name}" for name in ("MonaiKFold", "NnUNetKFold")},
    **{
        name: f"from foldrunner.integrations.monai import {name}"
        for name in ("FoldEnsemble", "TrialHandler", "load_ensemble")
    },
    **{
        name: f"from monai.transforms import {name}"
        for name in ("Compose", "LoadImaged", "RandFlipd", "RandSpatialCropd", "Spacingd")
    },
    **{name: f"from monai.data import {name}" for name in ("DataLoader", "Dataset")},
    **{name: f"from study import {name}" for name in ("build", "evaluate", "fit_one_epoch", "train")},
    "joblib": "import joblib, foldrunner.integrations.joblib",
    "torch": "import torch",
    "optuna": "import optuna",
    "isolated": "from foldrunner import isolated",
    "loguniform": "from scipy.stats import loguniform",
    "Observer": "from foldrunner.core.scheduler.events import Observer",
    "Request": "from foldrunner.core.run.source import Request",
    "Source": "from foldrunner.core.run.source import Source",
    "Race": "from foldrunner.search.race import Race",
    "Scoreboard": "from foldrunner.search.race import Scoreboard",
    "SVC": "from sklearn.svm import SVC",
    "cross_validate": "from sklearn.model_selection import cross_validate",
    "sliding_window_inference": "from monai.inferers import sliding_window_inference",
    "SupervisedTrainer": "from monai.engines import SupervisedTrainer",
    "ValidationHandler": "from monai.handlers import ValidationHandler",
    "KEYS": "KEYS = ['image', 'label']",
    "cases": "cases = [{'patient': number // 2} for number in range(20)]",
    "X": "import numpy\nX = numpy.arange(20.0)[:, None]",
    "y": "import numpy\ny = numpy.arange(20) % 2",
    "classifier": "classifier = SVC().fit(X, y)",
    "epoch": "epoch = 0",
    "loss": "loss = 0.5",
    "run": "run = load_run('runs/spleen')",
    "images": "images = torch.zeros(1, 1, 96, 96, 96)",
    "build_network": "def build_network(params):\n    return torch.nn.Conv3d(1, 2, 1)",
    **{name: f"{name} = build_network({{}})" for name in ("model", "first", "second", "third")},
    "adam": "adam = torch.optim.Adam(model.parameters())",
    "loss_function": "loss_function = torch.nn.MSELoss()",
    "loader": "loader = DataLoader([{'image': torch.ones(1, 2, 2, 2), 'label': torch.ones(2, 2, 2, 2)}])",
    "evaluator": "import monai\nevaluator = monai.engines.SupervisedEvaluator('cpu', loader, model)",
    "pl": "import pytorch_lightning as pl",
    "transformers": "import transformers",
    "module": "from pytorch_lightning.demos.boring_classes import BoringModel\nmodule = BoringModel()",
    "batches": "batches = torch.utils.data.DataLoader(torch.rand(4, 32))",
    "bert": (
        "sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, vocab_size=4)\n"
        "bert = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))"
    ),
    "texts": "texts = [{'input_ids': [1, 2], 'labels': 0}]",
    "arguments": "arguments = transformers.TrainingArguments('output', save_strategy='no')",
    "ignite_engine": "import ignite\nignite_engine = ignite.engine.Engine(lambda engine, batch: 0)",
}

_NNUNET = "nnUNet_raw/Dataset007_Neck"

FILES = {
    "study.py": """
        class Model:
            def __init__(self, lr): self.lr = lr
            def to(self, device): return self
            def state_dict(self): return {}
            def parameters(self):
                import torch
                return [torch.zeros(1, requires_grad=True)]

        def build(lr): return Model(lr)
        def fit_one_epoch(model, cases, optimizer=None): return 1 / len(cases)
        def evaluate(model, cases): return 0.5 + model.lr

        def train(trial):
            trial.report(0, loss=0.5)
            trial.save_predictions([{"dice": 0.5}] * len(trial.val))
            return {"dice": 0.5 + trial.params.get("lr", 0) + trial.fold / 100}
        """,
    "train.py": """
        import sys
        import hydra

        @hydra.main(config_path="conf", config_name="plain", version_base="1.3")
        def main(cfg):
            return {"dice": 0.5 + cfg.lr + cfg.fold / 100}

        if __name__ == "__main__":
            print("Dice: 0.5") if "--fold" in sys.argv else main()
        """,
    "held_out.csv": "image,patient\nheld_out.nii.gz,another\n",
    "conf/plain.yaml": "fold: 0\nlr: 0.001\n",
    "bin/module": "#!/bin/sh\n",
    f"{_NNUNET}/dataset.json": '{"channel_names": {"0": "CT"}, "labels": {"background": 0}, "file_ending": ".nii.gz"}',
    **{f"{_NNUNET}/imagesTr/neck_{number}_0000.nii.gz": "" for number in range(5)},
    **{f"{_NNUNET}/labelsTr/neck_{number}.nii.gz": "" for number in range(5)},
}
