# hydra/launcher=cluster hydra.launcher.partition=gpu, with hydra.sweep.dir on a file system that the nodes share.
defaults:
  - foldrunner_slurm
  - splits
  - _self_

partition: null
time: 2h
account: null
qos: null
constraint: null
gres: null
setup: []  # shell lines to run first, such as "module load cuda"
sbatch: {}
trials_per_job: 1
max_requeues: 5

cpus: 4
memory: 16GiB
