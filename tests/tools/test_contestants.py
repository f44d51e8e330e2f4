import pytest

from dense_kernels.tools import bench, contestants
from dense_kernels.tools.catalog import Workload


@pytest.mark.parametrize("batch", [1, 3])
def test_the_frozen_model_and_each_form_of_openvino_are_timed(batch):
    work = Workload("bc-10-4", batch, (16, 16), mode="inference")
    names = ["dense-kernels-frozen", "openvino", "openvino-throughput", "openvino-int8"]
    assert set(names) <= set(contestants.lineup(work, "all"))
    assert "openvino-int8" not in contestants.lineup(work, "usual")
    *exact, int8 = bench.run(work, [contestants.OURS, *names], 1)["rows"]
    assert all(row["median_ms"] and not row["note"] for row in exact)
    assert int8["median_ms"] and "in 8 bits; its output differs from ours by" in int8["note"]
