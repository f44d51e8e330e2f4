import pytest

from dense_kernels.tools import bench, contestants
from dense_kernels.tools.catalog import Workload
from tests.support import python


@pytest.mark.parametrize("batch", [1, 3])
def test_the_frozen_model_and_each_form_of_openvino_are_timed(batch):
    work = Workload("bc-10-4", batch, (16, 16), mode="inference")
    names = ["dense-kernels-frozen", "openvino", "openvino-throughput", "openvino-int8"]
    assert set(names) <= set(contestants.lineup(work, "all"))
    assert "openvino-int8" not in contestants.lineup(work, "usual")
    *exact, int8 = bench.run(work, [contestants.OURS, *names], 1)["rows"]
    assert all(row["median_ms"] and not row["note"] for row in exact)
    assert int8["median_ms"] and "in 8 bits; its output differs from ours by" in int8["note"]


def test_a_signal_can_still_be_handled_after_openvino_has_run():
    script = """
import gc, signal
from dense_kernels.tools.catalog import Workload
from dense_kernels.tools.contestants import Field

field = Field(Workload("bc-10-4", 1, (8, 8), mode="inference"))
first, second = field.openvino(), field.openvino(throughput=True)
del first
gc.collect()
del second
gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""
    done = python("-c", script, check=False)
    assert (done.returncode, done.stdout.strip()) == (0, "handled")
