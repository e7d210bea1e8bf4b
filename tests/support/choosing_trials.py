"""Tasks for the tests of choosing, apart from them since those import much."""

import json
import random

from support.inside import marked


def score(trial):
    if marked("broken") and trial.params["x"] > 0.8 and trial.fold == 4:
        raise ValueError("broken")
    luck = random.Random(f"{trial.params['x']}{trial.fold}").gauss(0, 0.005)
    value = trial.params["x"] + trial.fold % 2 / 10 + luck
    return {"dice": value, "loss": -value}


def recorded(trial):
    sides = {"train": trial.train, "val": trial.val}
    assert [trial.data[index] for index in trial.val_indices] == list(trial.val)
    seen = {side: sorted({case["patient"] for case in cases}) for side, cases in sides.items()}
    (trial.dir / "seen").write_text(json.dumps(seen | {"count": len(trial.data), "shared": trial.shared}))
    if marked("broken") and trial.stage == "inner" and trial.fold == 1:
        raise ValueError("broken")
    trial.save_predictions([{"dice": trial.params["x"]} for _ in trial.val])
    return {"dice": trial.params["x"], "loss": trial.params["x"]}
