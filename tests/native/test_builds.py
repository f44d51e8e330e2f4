"""Each of these compiles csrc/, which takes a minute or two."""

import functools
import os
import platform
import runpy
import shlex
import shutil
import struct
import subprocess
import sys

import pytest
import torch

import dense_kernels as dk
from dense_kernels.kernels import backend, cpu, native, trial
from dense_kernels.tools import check
from tests.native.foreign import served_by
from tests.support import ROOT, python

pytestmark = pytest.mark.build
MINGW = "x86_64-w64-mingw32-g++-posix"


def build(folder, **environment):
    python(
        "setup.py",
        "build_ext",
        "-b",
        folder,
        "-t",
        folder / "temp",
        CUDA_HOME=str(folder),
        DENSE_KERNELS_REQUIRE_CPU="1",
        **environment,
    )
    (library,) = folder.glob("_dense_kernels_cpu.*")
    return library


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def assert_computes(folder, compiler, flags, levels, runner=(), link=()):
    """Builds the library, and runs `check` on its kernels. `runner` starts the target's programs."""
    library, program = (
        build(folder, CXX=compiler, CXXFLAGS=f"{flags} -Werror"),
        folder / "server.exe",
    )
    source = ROOT / "tests/native/server.cpp"
    subprocess.run(
        [compiler, "-std=c++20", "-O1", "-pthread", *link, source, "-o", program], check=True
    )
    host = torch.device("cpu")
    with served_by([*runner, program, library]) as server, pytest.MonkeyPatch.context() as patch:
        for level in levels:
            patch.setenv("DENSE_KERNELS_CPU_LEVEL", level)
            for dtype in native.DTYPES:
                before = server.calls
                assert trial.faults_of(functools.partial(backend, "cpu"), host, dtype) == [], level
                assert server.calls > before
        before = server.calls
        outcomes = list(check.outcomes(None, lambda _: None, [host]))
        assert [outcome for outcome in outcomes if not outcome.passed] == []
        assert server.calls > before + len(outcomes)
    return library


def test_the_native_code_is_clean_under_asan_and_ubsan(tmp_path):
    build(tmp_path, CXXFLAGS="-Og -fsanitize=address,undefined -fno-sanitize-recover=all")
    runtimes = (
        subprocess.check_output(["c++", f"-print-file-name=lib{name}.so"], text=True).strip()
        for name in ("asan", "stdc++")
    )
    done = python(
        ROOT / "tests/native/under_sanitizers.py",
        tmp_path,
        cwd=tmp_path,
        PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}",
        LD_PRELOAD=" ".join(runtimes),
        ASAN_OPTIONS="detect_leaks=0",
        OMP_WAIT_POLICY="passive",
    )
    assert done.stdout.strip() == "clean"


@needs("clang++")
def test_clangs_kernels_pass_check(tmp_path):
    assert_computes(tmp_path, "clang++", "-O1", cpu.supported_levels())


@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_the_aarch64_kernels_pass_check_under_qemu(tmp_path):
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    assert_computes(tmp_path, "aarch64-linux-gnu-g++", "-O3", ["baseline"], qemu)


@needs(MINGW, "wine")
def test_the_windows_kernels_pass_check_under_wine(tmp_path, monkeypatch):
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDEBUG", "-all")
    try:
        library = assert_computes(
            tmp_path, MINGW, "-O1", cpu.supported_levels(), ["wine"], ["-static"]
        )
    finally:
        subprocess.run(["wineserver", "--kill"])  # that of this prefix
    assert library.suffix == ".dll"


def test_it_compiles_for_macos_on_arm64(tmp_path):
    pytest.importorskip("ziglang")
    library = build(
        tmp_path,
        CXX=f"{shlex.quote(sys.executable)} -m ziglang c++ -target aarch64-macos.11.0",
        CXXFLAGS="-O1 -Werror",
        LDFLAGS="-nostdlib++",  # which Zig would compile, and the library does not use
    )
    mach_o_64, arm64, dylib = 0xFEEDFACF, 0x0100000C, 6
    assert struct.unpack_from("<II4xI", library.read_bytes()) == (mach_o_64, arm64, dylib)
    assert library.suffix == ".dylib" and b"_dk_run\0" in library.read_bytes()


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"CXX": "", "PATH": ""}, "no c++, g++ or clang++ was found in PATH"),
        ({"CXX": "absent++"}, "CXX names absent++, which was not found"),
        ({"CXXFLAGS": "-fno-such-flag"}, "-fno-such-flag"),
    ],
)
def test_a_build_that_fails_names_its_cause(environment, cause, tmp_path):
    command = "setup.py", "build_ext", "-b", tmp_path, "-t", tmp_path / "temp"
    environment = environment | {"CUDA_HOME": str(tmp_path)}
    python(*command, **environment)
    assert cause in runpy.run_path(tmp_path / "_dense_kernels_build.py")["OMITTED"]["cpu"]
    strict = python(*command, check=False, DENSE_KERNELS_REQUIRE_CPU="1", **environment)
    assert strict.returncode and cause in strict.stderr


@pytest.mark.network
def test_the_manylinux_wheel_passes_check_where_there_is_no_compiler(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    built = ".[!c]*", "build", "*.so", "*.egg-info", "_dense_kernels_build.py"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(*built))
    environment = os.environ | {"CUDA_HOME": str(tmp_path), "CXXFLAGS": "-Og"}
    subprocess.run([source / ".ci/wheel", tmp_path], env=environment, check=True)
    (wheel,) = tmp_path.glob(f"*-{dk.__version__}-cp311-abi3-manylinux*_{platform.machine()}.whl")
    python("-m", "pip", "install", "--no-deps", "--target", site, wheel)

    def run(*arguments, **options):
        bare = {"PATH": "", "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
        return python(site / "bin/dense-kernels", *arguments, cwd=tmp_path, **bare, **options)

    assert run("--version").stdout == f"dense-kernels {dk.__version__}\n"
    report = run("check").stdout
    assert "cpu library: built" in report and "backend for cpu: cpu" in report
    assert "the build left the cuda library out: no nvcc was found" in report
    assert "checks passed" in report

    (site / "_dense_kernels_cpu.so").write_text("no library")
    report = run("check").stdout
    assert "backend for cpu: stock, the cpu library will not load" in report
    assert "checks passed" in report
    assert run(
        "check", check=False, DENSE_KERNELS_BACKEND="cpu"
    ).returncode  # as cibuildwheel runs it
