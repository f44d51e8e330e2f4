"""The test device: it executes the PTX of each launch on the CPU, and checks every access.

Triton's own compiler and launcher run as on a card. A fault is the launch's error. The device does
not see what ptxas makes of the PTX, nor fences, nor Blackwell's sm_100 instructions.
"""

import contextlib
import ctypes
import functools
import itertools
import types
from array import array
from pathlib import Path
from unittest import mock

import torch

from benchmarks import offline
from dense_kernels.kernels.gpu import binaries

_LAUNCH_FAILED = 719
_numbers = itertools.count(1)


@functools.cache
def _execute():
    folder = Path(__file__).parent
    flags = "-std=c++20 -O3 -march=native -ffp-contract=off -fno-math-errno -Wall -Werror"
    sources = [folder / "executor.cpp", *sorted(folder.glob("*.h"))]
    execute = ctypes.CDLL(
        str(offline.built("executor.so", ["c++", *flags.split()], sources))
    ).execute
    pointer, integer = ctypes.c_void_p, ctypes.c_uint64
    execute.argtypes = (integer, ctypes.c_char_p, integer, pointer, pointer, pointer, integer)
    execute.restype = pointer
    return execute


class Device:
    def __init__(self, edit):
        self.executed = []  # each launch's binary
        self._edit, self._texts, self._current = edit, {}, None

    def start(self, launch, queue, start=binaries.Launch.start):
        """Starts a launch so that it may touch only its tensors' memory, also from a program."""

        def extent(arg):
            if isinstance(arg, torch.Tensor):
                return arg.storage_offset() * arg.itemsize, arg.untyped_storage().nbytes()
            whole = queue.slots[arg.slot]
            last = sum((n - 1) * step for n, step in zip(whole.shape, whole.strides, strict=True))
            return arg.offset * arg.itemsize, (last + 1) * arg.itemsize

        def bounded(function, *args, source):
            storages = {at: extent(arg) for at, arg in enumerate(args) if hasattr(arg, "data_ptr")}
            binary = launch.binary

            def run(*values):
                extents = array("Q")
                for at, (before, size) in storages.items():
                    extents.extend([values[at] - before, values[at] - before + size])
                _active[-1]._current = binary, extents
                function(*values)

            queue.launch(run, *args, source=source)

        start(launch, types.SimpleNamespace(scratch=queue.scratch, launch=bounded))

    def on_launch(self, configuration, function, arguments):
        binary, extents = self._current
        if function not in self._texts:
            self._texts[function] = self._edit(binary.asm["ptx"]).encode()
        self.executed.append(binary)
        scratch, (address, count) = binary.metadata.global_scratch_size, extents.buffer_info()
        fault = _execute()(
            function, self._texts[function], scratch, configuration, arguments, address, count // 2
        )
        if fault:
            ctypes.c_void_p.in_dll(offline.stand_in_driver(), "fault").value = fault
        return _LAUNCH_FAILED if fault else 0


_active = []


@contextlib.contextmanager
def emulated(capability=90, processors=2, edit=None, tf32=None, fresh=False):
    """Within this context, the CPU is that card. Few processors give small inputs the large tiles.

    A `fresh` card has loaded and checked nothing yet. So has one that may `edit` each binary's PTX.
    """
    card = offline.CARDS[capability]
    card = card._replace(processors=processors or card.processors)
    device = Device(edit or str)
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(device.on_launch)
    hook = ctypes.c_void_p.in_dll(offline.stand_in_driver(), "on_launch")
    before, hook.value = hook.value, ctypes.cast(callback, ctypes.c_void_p).value
    _active.append(device)
    try:
        with (
            offline.offline_card(card, next(_numbers) if edit or fresh else 0, tf32),
            mock.patch.object(binaries.Launch, "start", lambda *args: device.start(*args)),
        ):
            yield device
    finally:
        hook.value = before
        _active.pop()
