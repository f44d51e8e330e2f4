"""Runs docs/frameworks.md. Each part has a process of its own, as fastai patches torch on import."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.support import ROOT, python

_STRICT = """
import warnings, torch, dense_kernels as dk
warnings.simplefilter("error", dk.SlowPathWarning)
"""
_LIGHTNING = """
trained = classifier.net.cpu()
torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
assert model.features.norm5.num_batches_tracked == 2
assert [path.fused for path in dk.explain(trained, data[:2][0])] == [True] * 4
"""
_FASTAI = """
from fastai.learner import load_learner
for each in (learner, converted):
    x = loaders.one_batch()[0].as_subclass(torch.Tensor)
    assert [path.fused for path in dk.explain(each.model, x)] == [True] * 4
    each.export()
    loaded = load_learner("pets/export.pkl")
    torch.testing.assert_close(*[one.predict("pets/cat/0.png")[2] for one in (loaded, each)])
"""


def _run(heading, checks, folder):
    section = (ROOT / "docs/frameworks.md").read_text().split(f"\n## {heading}\n")[1]
    examples = re.findall(r"```python\n(.*?)```", section.split("\n## ")[0], re.DOTALL)
    python("-c", "\n".join([_STRICT, *examples, checks]), cwd=folder, PYTHONPATH=str(ROOT))


def test_lightning_trains_fused_and_its_checkpoint_loads(tmp_path):
    _run("Lightning", _LIGHTNING, tmp_path)


@pytest.mark.network
def test_fastai_fine_tunes_and_exports_a_built_and_a_converted_model(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        for index in range(4):
            pixels = np.random.default_rng(index).integers(256, size=(64, 64, 3), dtype="uint8")
            Image.fromarray(pixels).save(tmp_path / "pets" / name / f"{index}.png")
    _run("fastai", _FASTAI, tmp_path)
