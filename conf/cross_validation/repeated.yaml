defaults:
  - by_patient
  - _self_

folds: 5
repeats: 3
