seed: 0
data:
  fold: 0
  file: ${hydra:runtime.cwd}/slices.npz
trainer:
  _target_: pytorch_lightning.Trainer
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_epochs: 10
  enable_progress_bar: false
hydra:
  job:
    chdir: true
