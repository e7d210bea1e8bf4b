fold: 0
base: 0.5
