# What both presets share: the launcher makes the splits, and gives the sweeper the mean Dice.
data: ${data.list}
cv: ${cross_validation.folds}
repeats: ${cross_validation.repeats}
groups: ${cross_validation.groups}
stratify: ${cross_validation.stratify}
seed: ${cross_validation.seed}
metric: dice
on_oom:
  - batch_size: 2
  - batch_size: 1
