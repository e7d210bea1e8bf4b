"""Stands in for the user's script in a process that starts `__main__` anew.

multiprocessing does that for spawned loader workers, and Lightning for further DDP ranks.
"""

import sys

from foldrunner.worker.main import adopt, load_task
from foldrunner.worker.trial import current_trial

if __name__ in ("__main__", "__mp_main__"):
    _trial = current_trial()
    adopt({"import_path": _trial._spec.task.import_path, "argv": _trial._spec.task.argv})
    _task = load_task(_trial)
    if __name__ == "__main__":
        _task(_trial)  # another rank: the first one writes the result
    else:
        globals().update(vars(sys.modules["__main__"]))
