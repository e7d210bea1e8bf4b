import sys

for epoch in range(3):
    print(f"Dice: {(epoch + int(sys.argv[1])) / 4}")
