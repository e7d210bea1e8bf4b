"""Runs a torch task on the CPU while the stand-in driver and torch's figures show its tensors as GPU memory.

It is a model of the caching allocator, not the allocator: blocks are reused when they are large enough, and given
back only when the cap is reached. Tensors that exist only inside a backward pass are not seen.
"""

import os
import weakref

from support.inside import GIB, MIB, hold, pretend_cuda_starts

CONTEXT = 300 * MIB


class Allocator:
    def __init__(self, cap, figures):
        self.cap, self.figures = cap, figures
        self.cards = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        self.live, self.idle = set(), []
        self.allocated = self.peak = self.reserved = 0
        self._reserve(0)

    def see(self, storage):
        import torch

        size = storage.nbytes()
        if size < 4096 or storage.data_ptr() in self.live:
            return
        block = min((block for block in self.idle if block >= size), default=None)
        if block:
            self.idle.remove(block)
        else:
            if self.reserved + size > self.cap:
                self._reserve(-sum(self.idle))
                self.idle.clear()
            if self.reserved + size > self.cap:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB.")
            self._reserve(size)
        self.live.add(storage.data_ptr())
        self._allocate(size)
        weakref.finalize(storage, self._free, storage.data_ptr(), size, block or size).atexit = False

    def _free(self, address, size, block):
        self.live.remove(address)
        self._allocate(-size)
        self.idle.append(block)

    def _allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.figures.update({"allocated_bytes.all.current": self.allocated, "allocated_bytes.all.peak": self.peak})

    def _reserve(self, size):
        self.reserved += size
        self.figures["reserved_bytes.all.current"] = self.reserved
        for card in range(self.cards):
            hold(CONTEXT + self.reserved // (card + 1), card)


def mirrored(task):
    def train(trial):
        import torch

        from foldrunner.worker.leaks import buffers

        figures = {}
        fractions = pretend_cuda_starts(8 * GIB, figures)
        allocator = Allocator(fractions.get(0, 1) * 8 * GIB, figures)
        buffers.HOST_DEVICES = ()
        trial.device = "cpu"

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                if isinstance(result, torch.Tensor):
                    allocator.see(result.untyped_storage())
                return result

        with Watch():
            return task(trial)

    return train
