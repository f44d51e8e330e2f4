"""The benchmark harness, the memory report, the self-check and the trainer."""

import os

# OpenVINO and ONNX Runtime report to their makers unless told not to before they are imported.
for _switch in ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY"):
    os.environ.setdefault(_switch, "1")
