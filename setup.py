"""Builds csrc/ with ninja into two plain shared libraries, which need no part of PyTorch.

A library that cannot be built is left out, with the reason in `_dense_kernels_build.py`, from
where `dense-kernels check` reports it. With DENSE_KERNELS_REQUIRE_CPU=1, a missing CPU library
is an error.
"""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

_shared = runpy.run_path(str(Path(__file__).parent / "dense_kernels/kernels/sources.py"))
SOURCES, source_hash = _shared["SOURCES"], _shared["source_hash"]
library_file = _shared["library_file"]
RECORD = "_dense_kernels_build.py"

AVX2 = "-mavx2 -mfma -mf16c -mbmi -mpopcnt"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512"
X86_LEVELS = {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": f"{AVX512} -mavx512bf16"}
CXX_FLAGS = (
    "-std=c++20 -O3 -fvisibility=hidden -fno-exceptions -fno-rtti -fno-strict-aliasing "
    "-fno-math-errno -ffp-contract=off -Wall -Wextra -Wno-psabi -Wno-uninitialized"
)
# Machine code for common cards, and PTX that the driver compiles for any other.
NVCC_FLAGS = (
    "-std=c++17 -O3 -shared -cudart static "
    "-gencode arch=compute_75,code=[sm_75,compute_75] -gencode arch=compute_80,code=sm_80 "
    "-gencode arch=compute_90,code=sm_90"
)


class Step(NamedTuple):
    output: str
    command: list[str]
    inputs: Sequence[str] = ()


def words(variable: str) -> list[str]:
    """An environment variable as arguments. On Windows, a backslash escapes nothing."""
    value = os.environ.get(variable, "")
    if shutil.which(value):  # a program whose path may have spaces
        return [value]
    return shlex.split(value.replace("\\", "\\\\") if os.name == "nt" else value)


def output_of(command: list[str], folder: Path | None = None) -> str:
    return subprocess.check_output(
        command, cwd=folder, input="", stderr=subprocess.STDOUT, text=True, errors="replace"
    )


def find_compiler() -> list[str]:
    compiler = (
        words("CXX") or [name for name in ("c++", "g++", "clang++") if shutil.which(name)][:1]
    )
    if not compiler:
        raise FileNotFoundError("no c++, g++ or clang++ was found in PATH; install one, or set CXX")
    if not (program := shutil.which(compiler[0])):
        raise FileNotFoundError(f"CXX names {compiler[0]}, which was not found")
    return [os.path.abspath(program), *compiler[1:]]  # it runs in the build folder


def cpu_steps(define: str) -> list[Step]:
    """The last step's output is the library."""
    compiler, own_flags = find_compiler(), words("CXXFLAGS")
    # The compiler's macros tell its target, which need not be this machine.
    listing = output_of([*compiler, *own_flags, "-dM", "-E", "-x", "c++", "-"])
    macros = set(re.findall(r"#define (\w+)", listing))
    platform = "win32" if "_WIN32" in macros else "darwin" if "__APPLE__" in macros else "linux"
    flags, link = CXX_FLAGS.split(), ["-shared"]
    if platform != "win32":
        flags.append("-fPIC")
    if "__MINGW32__" in macros:
        link.append("-static")  # users have none of MinGW's own DLLs
    if "__clang__" not in macros:
        flags.append("-Wno-maybe-uninitialized")
        if platform == "win32":  # GCC spills AVX registers to a stack that it has not aligned
            flags.append("-Wa,-muse-unaligned-vector-move")
    driver = [*compiler, *flags, *own_flags]

    def compiled(name: str, source: str, *options: str) -> Step:
        files = ["-c", str(SOURCES / "cpu" / source), "-MD", "-MF", f"{name}.o.d"]
        return Step(f"{name}.o", [*driver, *options, *files, "-o", f"{name}.o"])

    levels = {"baseline": "", **(X86_LEVELS if "__x86_64__" in macros else {})}
    steps = [compiled("entry", "entry.cpp", define)]
    for level, options in levels.items():
        steps.append(compiled(level, "kernels.cpp", *options.split(), f"-DDK_RUN=run_{level}"))
    objects, library = [step.output for step in steps], library_file("cpu", platform)
    command = [*compiler, *own_flags, *link, *objects, *words("LDFLAGS"), "-o", library]
    return [*steps, Step(library, command, objects)]


def cuda_steps(define: str) -> list[Step]:
    home = os.environ.get("CUDA_HOME")
    folder = Path(home, "bin") if home else None
    if (nvcc := shutil.which("nvcc", path=folder)) is None:
        raise FileNotFoundError(f"no nvcc was found in {folder or 'PATH'}")
    host = [] if os.name == "nt" else ["-Xcompiler", "-fPIC,-fvisibility=hidden"]
    source, library = str(SOURCES / "cuda/entry.cu"), library_file("cuda", sys.platform)
    return [Step(library, [nvcc, *NVCC_FLAGS.split(), *host, define, source, "-o", library])]


def build(steps: list[Step], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    # ninja gives a command to sh, or on Windows straight to the program.
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    lines = ["rule run", "  command = $line", "  description = $out"]
    for step in steps:
        lines.append(f"build {step.output}: run {' '.join(step.inputs)}")
        lines.append(f"  line = {join(step.command).replace('$', '$$')}")
        lines += [f"  depfile = {step.output}.d"] if step.output.endswith(".o") else []
    (folder / "build.ninja").write_text("\n".join(lines) + "\n", encoding="utf-8")
    ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    # A bare `python setup.py build_ext` on an offline machine may have no ninja.
    for command in [[ninja]] if ninja else [step.command for step in steps]:
        print(output_of(command, folder))
    return folder / steps[-1].output


def first_error(output: str) -> str:
    lines = output.splitlines()
    errors = [line for line in lines if "error" in line.lower() and " -o " not in line]
    return (errors or lines)[0][:300]


class NinjaBuild(build_ext):
    def run(self) -> None:
        digest = source_hash()
        target = Path() if self.inplace or self.editable_mode else Path(self.build_lib)
        target.mkdir(parents=True, exist_ok=True)
        omitted = {}
        for name, steps_for in (("cpu", cpu_steps), ("cuda", cuda_steps)):
            for stale in target.glob(f"_dense_kernels_{name}.*"):
                stale.unlink()
            try:
                steps = steps_for(f'-DDK_SOURCE_HASH="{digest}"')
                shutil.copy(build(steps, Path(self.build_temp, name)), target)
            except (OSError, subprocess.CalledProcessError) as error:
                output = str(getattr(error, "output", None) or error)
                if name == "cpu" and os.environ.get("DENSE_KERNELS_REQUIRE_CPU") == "1":
                    sys.exit(f"error: the cpu library did not build:\n{output}")
                print(f"warning: the {name} library is left out:\n{output}", file=sys.stderr)
                omitted[name] = first_error(output)
        (target / RECORD).write_text(f"SOURCE_HASH = {digest!r}\nOMITTED = {omitted!a}\n")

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
