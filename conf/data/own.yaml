# data=own data.list=cases.csv: a data list with the columns image, label and patient.
# Volumes must have one size, divisible by 4, and labels of 0 and 1.
list: ???
channels: 1
