"""The precisions in which a model is measured."""

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    name: str
    parameters: torch.dtype
    compute: torch.dtype

    def autocast(self, device: torch.device | str) -> torch.autocast:
        mixed = self.compute != self.parameters
        return torch.autocast(torch.device(device).type, self.compute if mixed else None, mixed)


FLOAT64 = Precision("fp64", torch.float64, torch.float64)
PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", torch.float32, torch.float32),
        Precision("bf16", torch.float32, torch.bfloat16),
        Precision("fp16", torch.float32, torch.float16),
        Precision("pure-bf16", torch.bfloat16, torch.bfloat16),
        Precision("pure-fp16", torch.float16, torch.float16),
    )
}
AUTOCAST = ("fp32", "bf16", "fp16")  # one for each dtype that convolutions run in
