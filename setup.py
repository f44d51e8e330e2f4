"""Builds csrc/ with ninja into two plain shared libraries, which need no part of PyTorch.

A library that cannot be built is left out, with the reason in `_dense_kernels_build.py`, from
where `dense-kernels check` reports it.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

_shared = runpy.run_path(str(Path(__file__).parent / "dense_kernels/kernels/sources.py"))
SOURCES, source_hash = _shared["SOURCES"], _shared["source_hash"]
RECORD = "_dense_kernels_build.py"

AVX2 = "-mavx2 -mfma -mf16c -mbmi -mpopcnt"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512"
X86_LEVELS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": f"{AVX512} -mavx512bf16"}
CXX_FLAGS = (
    "-std=c++20 -O3 -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -fno-strict-aliasing "
    "-fno-math-errno -ffp-contract=off -Wall -Wextra -Wno-psabi -Wno-uninitialized -Wno-maybe-uninitialized"
)
# Machine code for common cards, and PTX that the driver compiles for any other.
NVCC_FLAGS = (
    "-std=c++17 -O3 -shared -cudart static -Xcompiler -fPIC,-fvisibility=hidden "
    "-gencode arch=compute_75,code=[sm_75,compute_75] -gencode arch=compute_80,code=sm_80 "
    "-gencode arch=compute_90,code=sm_90"
)


def cpu_commands(define: str) -> dict[str, tuple[list[str], str]]:
    """Each target's inputs and command."""
    compiler = os.environ.get("CXX", "c++")
    flags = f"{CXX_FLAGS} {os.environ.get('CXXFLAGS', '')}"
    machine = subprocess.check_output([*shlex.split(compiler), "-dumpmachine"], text=True)
    levels = {"baseline": "", **(X86_LEVELS if machine.startswith("x86_64") else {})}
    objects = {"entry.o": f"{define} -c {quoted(SOURCES / 'cpu/entry.cpp')}"}
    for level, options in levels.items():
        objects[f"{level}.o"] = (
            f"{options} -DDK_RUN=run_{level} -c {quoted(SOURCES / 'cpu/kernels.cpp')}"
        )
    commands: dict[str, tuple[list[str], str]] = {
        name: ([], f"{compiler} {flags} {rest} -MD -MF {name}.d -o {name}")
        for name, rest in objects.items()
    }
    commands["library"] = (
        list(objects),
        f"{compiler} {flags} -shared {' '.join(objects)} -o library",
    )
    return commands


def cuda_commands(define: str) -> dict[str, tuple[list[str], str]]:
    home = os.environ.get("CUDA_HOME")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if nvcc is None:
        raise FileNotFoundError(f"no nvcc was found in {f'{home}/bin' if home else 'PATH'}")
    source = quoted(SOURCES / "cuda/entry.cu")
    return {"library": ([], f"{quoted(nvcc)} {NVCC_FLAGS} {define} {source} -o library")}


def quoted(path: Path | str) -> str:
    return shlex.quote(str(path))


class NinjaBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return f"{fullname}.so"  # loaded by ctypes, so tied to no Python version

    def run(self) -> None:
        digest = source_hash()
        target = Path() if self.inplace or self.editable_mode else Path(self.build_lib)
        target.mkdir(parents=True, exist_ok=True)
        omitted = {}
        for name, commands in (("cpu", cpu_commands), ("cuda", cuda_commands)):
            library = target / self.get_ext_filename(f"_dense_kernels_{name}")
            library.unlink(missing_ok=True)
            try:
                built = self.ninja(name, commands(shlex.quote(f'-DDK_SOURCE_HASH="{digest}"')))
                shutil.copy(built, library)
            except (OSError, subprocess.CalledProcessError) as error:
                output = str(getattr(error, "output", None) or error)
                print(f"warning: the {name} library is left out:\n{output}", file=sys.stderr)
                errors = [
                    line
                    for line in output.splitlines()
                    if "error" in line.lower() and " -o " not in line
                ]
                omitted[name] = (errors or output.splitlines())[0][:300]
        (target / RECORD).write_text(f"SOURCE_HASH = {digest!r}\nOMITTED = {omitted!r}\n")

    def ninja(self, name: str, commands: dict[str, tuple[list[str], str]]) -> Path:
        folder = Path(self.build_temp, name)
        folder.mkdir(parents=True, exist_ok=True)
        lines = ["rule run", "  command = $line", "  description = $out"]
        for output, (inputs, command) in commands.items():
            lines += [
                f"build {output}: run {' '.join(inputs)}",
                f"  line = {command.replace('$', '$$')}",
            ]
            lines += [f"  depfile = {output}.d"] if output.endswith(".o") else []
        (folder / "build.ninja").write_text("\n".join(lines) + "\n")
        program = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
        # A bare `python setup.py build_ext` on an offline machine may have no ninja.
        for line in [quoted(program)] if program else [command for _, command in commands.values()]:
            print(
                subprocess.check_output(
                    line, shell=True, cwd=folder, text=True, stderr=subprocess.STDOUT
                )
            )
        return folder / "library"

    def get_outputs(self) -> list[str]:
        return []

    def get_output_mapping(self) -> dict[str, str]:
        return {}


if __name__ == "__main__":
    setup(
        # This makes the wheel a platform wheel, and tells an editable install about the record.
        ext_modules=[Extension(Path(RECORD).stem, [])],
        cmdclass={"build_ext": NinjaBuild},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
