import shutil

import pytest
import torch

import dense_kernels as dk
from dense_kernels import kernels
from dense_kernels.errors import LaunchError
from dense_kernels.kernels.gpu import launch, vetting
from dense_kernels.kernels.trial import TRIALS
from tests.support import ROOT, assert_accurate, python, twins

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU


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
    script = "import torch, dense_kernels as dk; print(dk.explain(dk.DenseBlock(1, 4, 1, 4), torch.ones(2, 4, 2, 2)))"
    done = python("-c", script, cwd=tmp_path)
    assert "fused, on the reference backend" in done.stdout
    assert "BackendWarning" in done.stderr and reason in done.stderr


def test_vetting_passes_right_kernels_and_catches_wrong_ones(monkeypatch):
    monkeypatch.setattr(vetting, "TRIALS", [TRIALS[0]._replace(inputs=8, outputs=8)])
    assert vetting.trial_fault(DEVICE, torch.bfloat16) == ""
    monkeypatch.setattr(
        launch.TritonKernels, "settle", lambda self, gradient, out: out.copy_(gradient.partial)
    )
    assert "disagrees with the reference in: settle" in vetting.trial_fault(DEVICE, torch.bfloat16)
    monkeypatch.setattr(launch, "compiled", lambda *_: 1 / 0)
    assert "failed: division by zero" in vetting.trial_fault(DEVICE, torch.bfloat16)


def test_a_kernel_that_fails_to_compile_mid_step_hands_over_to_the_reference(monkeypatch):
    def refuse(*_):
        raise LaunchError("out of shared memory")

    monkeypatch.setattr(kernels, "_verdicts", {(DEVICE, torch.float32): ("triton", "")})
    monkeypatch.setattr(launch.TritonKernels, "conv_backward", refuse)
    with pytest.warns(dk.BackendWarning, match="out of shared memory"):
        assert_accurate(twins, (3, 3, 20, 24), device=DEVICE.type)
    assert dk.backend_for(DEVICE)[0] == "reference"


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match=r"cpu, triton, reference.*'cuda'"), dk.use_backend("cuda"):
        pass
