import sys

from foldrunner import isolated


@isolated(out="calls", gpus=0, on_change=sys.argv[2])
def train(fold):
    return {"fold": fold, "predictions": (fold / 4, fold / 2)}


print([train(fold)["predictions"] for fold in range(int(sys.argv[1]))])
