# Trials share this machine's cards, or run on the CPU where there is none.
defaults:
  - foldrunner
  - splits
  - _self_

gpu_memory: auto
n_jobs: 2
