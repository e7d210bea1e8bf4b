# Drives tutorials/hydra_app.py. docs/hydra.md describes the launcher's settings.
defaults:
  - data: generated
  - model: unet
  - cross_validation: by_patient
  - override hydra/launcher: workstation
  - _self_

fold: 0  # the launcher sets it for each trial
lr: 0.01
epochs: 20
batch_size: 4
loader_workers: 0

hydra:
  mode: MULTIRUN  # only a multirun uses a launcher
