"""The fused BN-ReLU-Conv as a function."""

import torch
from torch import Tensor
from torch.nn import functional

from . import eligibility, validation
from .autograd import Call, run_stage
from .errors import InputError
from .runner import looks_channels_last
from .running import Running
from .stage import Stage
from .structure import Ineligible


def bn_relu_conv(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    bn_weight: Tensor | None,
    bn_bias: Tensor | None,
    conv_weight: Tensor,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`conv(relu(batch_norm(x)), conv_weight)` in 1D, 2D or 3D, zero-padded to keep the size.

    The BN arguments are those of `torch.nn.functional.batch_norm`; in training, running statistics
    that are given are updated in place. Kernel sides must be odd, and sides of 1 and 3 are fused.
    """
    sides = conv_weight.shape[2:]
    if not 1 <= len(sides) <= 3 or any([side % 2 == 0 for side in sides]):  # noqa: C419
        raise InputError(
            "expected a conv_weight with one to three kernel axes of odd size, "
            f"got shape {tuple(conv_weight.shape)}"
        )
    if eligibility.obstacle(x) is None:
        validation.check_rank(x, len(sides))
        validation.check_channels(x, conv_weight.shape[1], x.shape[1])
        validation.check_weight(x, conv_weight)
        reader, channels = eligibility.Reader(x), x.shape[1]
        try:
            unit = reader.normalisation(
                channels, bn_weight, bn_bias, running_mean, running_var, training, eps
            )
            unit = reader.convolution(unit, channels, conv_weight, None)
            options = reader.options()._replace(channels_last=looks_channels_last(x))
        except Ineligible:
            pass
        else:
            running = None
            if training and running_mean is not None and running_var is not None:
                running = Running(running_mean, running_var, None, momentum)
            stage = Stage((), (unit,), None, options)
            return run_stage(Call.of(stage, reader.grid, channels, [running]), x)
    y = functional.batch_norm(
        x, running_mean, running_var, bn_weight, bn_bias, training, momentum, eps
    )
    conv = (torch.conv1d, torch.conv2d, torch.conv3d)[len(sides) - 1]
    return conv(y.relu_(), conv_weight, padding=[side // 2 for side in sides])
