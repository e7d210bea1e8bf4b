# All scans of a patient stay on one side of each split.
folds: 3
repeats: 1
groups: patient
stratify: null
seed: 0
