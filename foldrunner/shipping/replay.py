"""Stands in for the user's script in a process that starts `__main__` anew.

multiprocessing does that for spawned loader workers, and Lightning for further DDP ranks.
"""

import multiprocessing
import sys
import zlib

from foldrunner.core.trial.main import adopt, load_task
from foldrunner.core.trial.set_up import set_up_process
from foldrunner.core.trial.trial import current_trial

if __name__ in ("__main__", "__mp_main__"):
    _trial = current_trial()
    adopt({"import_path": _trial._spec.task.import_path, "argv": _trial._spec.task.argv})
    # Each spawned child needs numbers of its own. Its name, such as SpawnPoolWorker-2, is the same in every run.
    _own = 0 if __name__ == "__main__" else zlib.crc32(multiprocessing.current_process().name.encode()) >> 1
    set_up_process(is_first=False, seed=_trial.seed ^ _own)
    _task = load_task(_trial)
    if __name__ == "__main__":
        _task(_trial)  # another rank: the first one writes the result
    else:
        globals().update(vars(sys.modules["__main__"]))
