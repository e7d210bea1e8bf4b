"""Memory climbs over thousands of steps, with jumps on images that have many boxes.

Expect the trial to restart from its checkpoint by itself, and to finish. On a GPU a second config keeps nothing,
yet torch's allocator reserves ever more as the masks grow: expect `cache`, with the setting to try.
"""

import random

from machine import count_cards, show, small_budget

from foldrunner import run_folds

STEPS = 3000


def train(trial):
    import torch

    kept = []
    state = trial.load_checkpoint() or {"step": 0, "boxes": 0}
    for step in range(state["step"], STEPS):
        boxes = random.randint(100, 200) if random.random() < 0.02 else random.randint(1, 6)
        if trial.params["keep_masks"]:
            kept.append(torch.ones(boxes, 112, 112, device=trial.device))
        elif step % 50 == 0:
            proposals = 200 + 45 * (step // 200)  # more of them pass the threshold as the model learns
            torch.ones(proposals, 112, 112, device=trial.device)
        state = {"step": step + 1, "boxes": state["boxes"] + boxes}
        trial.report(step, boxes=boxes)
        if state["step"] % 100 == 0:
            trial.save_checkpoint(state)
    return state


def options():
    return {"params": {"keep_masks": [True, False] if count_cards() else [True]}, **small_budget()}


if __name__ == "__main__":
    show(run_folds(train, **options()))
