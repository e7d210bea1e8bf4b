"""A machine with simulated NVIDIA cards, on which the real pynvml and a CUDA 13 build of torch both work.

The C files here stand in for NVIDIA's libraries. They book memory, and compute nothing: see CONTRIBUTING.md.
"""

import os
import subprocess
import uuid
from pathlib import Path

from support.inside import COMPUTE, EVEN_DEAD, GIB, MIB

ZERO_FIGURES, NO_FIGURES, NO_PROCESSES, NO_LISTS = 1, 2, 3, 4
EXCLUSIVE_PROCESS, PROHIBITED = 3, 2
NAME = "Simulated card"
CONTEXT = 400 * MIB


def build_driver(folder):
    library = folder / "libnvidia-ml.so.1"
    flags = ["-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic", "-pthread"]
    subprocess.run(["cc", *flags, "-o", library, *Path(__file__).parent.glob("*.c"), "-ldl"], check=True)
    (folder / "libcuda.so.1").symlink_to(library)
    return library


class GpuMachine:
    def __init__(self, folder, driver):
        self.folder = folder
        self._driver = driver
        self.uuids = []
        for name in ("settings", "held"):
            (folder / name).mkdir(parents=True)
        (folder / "cards").touch()
        self.set(context=CONTEXT)

    def variables(self):
        """Give these to a process, and it runs on this machine."""
        libraries = filter(None, [str(self._driver.parent), os.environ.get("LD_LIBRARY_PATH")])
        return {
            "SIMULATED_MACHINE": str(self.folder),
            "LD_LIBRARY_PATH": os.pathsep.join(libraries),  # where the driver's two libraries are looked up
            "LD_PRELOAD": str(self._driver),  # ahead of the CUDA libraries that torch brings
            "TORCH_CUDNN_V8_API_DISABLED": "1",  # only the older interface is simulated
        }

    def add(self, total=8 * GIB, reserved=0, mode=0, slice_of=-1):
        self.uuids.append(f"{'GPU' if slice_of < 0 else 'MIG'}-{uuid.uuid4()}")
        with open(self.folder / "cards", "a") as file:
            print(self.uuids[-1], total, reserved, mode, slice_of, file=file)
        return self.uuids[-1]

    def set(self, **settings):
        for name, value in settings.items():
            (self.folder / "draft").write_text(str(value))
            (self.folder / "draft").replace(self.folder / "settings" / name)

    def foreign(self, size, card=0):
        """Another program's memory. Unlink the file to free it."""
        path = self.folder / "held" / f"{card}.{os.getpid()}"
        path.write_text(f"{int(size)} {COMPUTE | EVEN_DEAD}")
        return path
