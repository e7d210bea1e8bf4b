# @package _global_
# Small generated scans, which a callback of the app writes on first use.
data:
  list: runs/generated-volumes/cases.csv
  channels: 1

hydra:
  callbacks:
    generate:
      _target_: __main__.GenerateVolumes
