"""Each of these compiles csrc/, which takes a minute or two."""

import os
import shutil
import subprocess

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.build


def build(folder, **environment):
    done = python(
        "setup.py",
        "build_ext",
        "-b",
        folder,
        "-t",
        folder / "temp",
        CUDA_HOME=str(folder),
        **environment,
    )
    assert (folder / "_dense_kernels_cpu.so").exists(), done.stderr[-3000:]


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


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs g++-aarch64-linux-gnu")
def test_it_compiles_for_aarch64(tmp_path):
    build(tmp_path, CXX="aarch64-linux-gnu-g++", CXXFLAGS="-O1 -Werror")
    elf_machine = (tmp_path / "_dense_kernels_cpu.so").read_bytes()[18]
    assert elf_machine == 183


def test_a_wheel_from_the_sdist_runs_outside_the_checkout_and_says_that_it_had_no_nvcc(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT,
        source,
        ignore=shutil.ignore_patterns(
            ".*", "build", "*.so", "*.egg-info", "_dense_kernels_build.py"
        ),
    )
    python(
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        source,
        CUDA_HOME=str(tmp_path),
        CXXFLAGS="-Og",
    )
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", site, wheel)
    report = python(
        site / "bin/dense-kernels",
        "check",
        cwd=tmp_path,
        PYTHONPATH=str(site),
        CUDA_VISIBLE_DEVICES="",
    ).stdout
    assert "cpu library: built" in report and "backend for cpu: cpu" in report
    assert "the build left the cuda library out: no nvcc was found" in report
    assert "checks passed" in report
