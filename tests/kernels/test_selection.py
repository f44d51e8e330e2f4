import shutil

import pytest

import dense_kernels as dk
from tests.support import ROOT, python


def test_import_needs_neither_triton_nor_plotting():
    heavy = "triton", "matplotlib", "torchvision", "torch._dynamo", "rich"
    script = f"""
import sys, torch, dense_kernels as dk
for _ in range(3):
    dk.DenseBlock(1, 4, 1, 4)(torch.ones(2, 4, 2, 2)).sum().backward()
print([m for m in {heavy} if m in sys.modules])
"""
    assert python("-c", script).stdout.strip() == "[]"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [("missing", "will not load"), ("garbage", "will not load"), ("stale", "other sources")],
)
def test_an_unusable_library_leaves_a_working_package_that_says_why(damage, reason, tmp_path):
    import _dense_kernels_build as record

    built = ROOT.joinpath(record.__file__).parent
    shutil.copytree(ROOT / "dense_kernels", tmp_path / "dense_kernels")
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    shutil.copy(record.__file__, tmp_path)
    if damage == "garbage":
        (tmp_path / "_dense_kernels_cpu.so").write_text("no library")
    elif damage == "stale":
        shutil.copy(built / "_dense_kernels_cpu.so", tmp_path)
        (tmp_path / "csrc/cpu/new.h").write_text("// an edit")
    script = """
import torch, dense_kernels as dk
for efficient in (False, True):
    print(dk.explain(dk.DenseBlock(1, 4, 1, 4, 0, efficient), torch.ones(2, 4, 2, 2)))
"""
    done = python("-c", script, cwd=tmp_path)
    plain, efficient = done.stdout.splitlines()
    assert "module by module" in plain and reason in plain
    assert "fused, on the reference backend" in efficient
    assert "BackendWarning" in done.stderr and reason in done.stderr


def test_an_unknown_backend_is_refused():
    with (
        pytest.raises(ValueError, match=r"cpu, triton, library, reference.*'cuda'"),
        dk.use_backend("cuda"),
    ):
        pass
