"""Which of a trial's processes this is. In distributed training all run the same code, and only rank 0 writes."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

# The variables for a rank and for their number, as torchrun and accelerate, Lightning, MPI and srun set them.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Rank(NamedTuple):
    number: int = 0
    is_alone: bool = True

    @property
    def is_first(self) -> bool:
        return self.number == 0


_last_in_group: Rank | None = None  # it still holds once the process group has been destroyed


def own_rank() -> Rank:
    """Returns this process's rank, found anew each time: Lightning makes a process a rank long after its start."""
    return _rank_in_group() or _rank_from_launcher() or _rank_from_spawn() or Rank()


def _rank_in_group() -> Rank | None:
    global _last_in_group
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        count = distributed.get_world_size()
        _last_in_group = Rank(distributed.get_rank(), is_alone=count == 1)
    return _last_in_group


def _rank_from_launcher() -> Rank | None:
    for rank_variable, count_variable in _LAUNCHERS:
        number, count = os.environ.get(rank_variable, ""), os.environ.get(count_variable, "")
        if number.isdecimal() and count.isdecimal() and int(count) > 1:
            return Rank(int(number), is_alone=False)
    return None


def _rank_from_spawn() -> Rank | None:
    """Reads the rank from the process's arguments.

    `torch.multiprocessing.spawn` sets no variable. It passes the rank as an argument of the process.
    """
    spawn = sys.modules.get("torch.multiprocessing.spawn")
    if spawn is None:
        return None
    process = sys.modules["multiprocessing"].current_process()
    if getattr(process, "_target", None) is not spawn._wrap:
        return None
    return Rank(process._args[1], is_alone=False)
