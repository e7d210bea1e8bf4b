"""Stands in for the user's script in a process that starts `__main__` anew.

multiprocessing does that for spawned loader workers, and Lightning for further DDP ranks.
"""

import sys

from foldrunner.worker.main import load_task
from foldrunner.worker.trial import current_trial

if __name__ == "__main__":
    load_task(current_trial())(current_trial())  # another rank: the first one writes the result
elif __name__ == "__mp_main__":
    load_task(current_trial())
    globals().update(vars(sys.modules["__main__"]))
