"""This machine's PyTorch, with each CPU kernel run by server.cpp, perhaps under an emulator."""

import contextlib
import ctypes
import subprocess
from array import array
from unittest import mock

from torch import Tensor

import dense_kernels as dk
from dense_kernels.kernels import cpu, interface

THREADS = 3
_LINE = 64


def _bytes_of(storage):
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


class Server:
    def __init__(self, process):
        self.process, self.calls = process, 0

    def call(self, level, operation, *fields):
        block, placed, words, addresses = bytearray(_LINE), {}, [], []  # offset 0 would be null
        for place, field in enumerate(fields):
            if isinstance(field, Tensor):
                storage = field.untyped_storage()
                if storage.data_ptr() not in placed:
                    placed[storage.data_ptr()] = len(block), storage
                    block += _bytes_of(storage)
                    block += bytes(-len(block) % _LINE)
                field = placed[storage.data_ptr()][0] + field.data_ptr() - storage.data_ptr()
                addresses += [place, 0]
            words.append(field)
        program = array("q", [level, operation, len(words), len(addresses) // 2])
        program.extend(words + addresses)
        sizes = array("q", [len(program) * program.itemsize, len(block)])
        self.process.stdin.write(sizes.tobytes() + program.tobytes() + block)
        self.process.stdin.flush()
        reply = self.process.stdout.read(len(block))
        assert len(reply) == len(block), f"the server ended with status {self.process.wait()}"
        for at, storage in placed.values():
            _bytes_of(storage).cast("B")[:] = reply[at : at + storage.nbytes()]
        self.calls += 1


@contextlib.contextmanager
def served_by(command):
    """Within this context the cpu backend is forced, and its kernels run in that process."""

    class ForeignKernels(cpu.CpuKernels):
        def __init__(self, queue, dtype):
            super().__init__(queue, dtype)
            self.settings = self.settings, server  # no plan is shared with other kernels

        def _run(self, operation, call):
            host = interface.Host(0, 0, THREADS, interface.NO_MATRIX, 0)
            fields = interface.words((host, call), [])
            self.queue.compute(server.call, self._level, operation, *fields)

    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe) as process,
        mock.patch.object(cpu, "CpuKernels", ForeignKernels),
        dk.use_backend("cpu"),
    ):
        server = Server(process)
        yield server
    assert process.returncode == 0
