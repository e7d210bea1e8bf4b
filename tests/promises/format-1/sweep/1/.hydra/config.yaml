fold: 1
base: 0.5
