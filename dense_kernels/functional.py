"""The fused BN-ReLU-Conv as a function."""

from torch import Tensor, nn
from torch.nn import functional

from . import eligibility, layouts, leaves, patches, validation
from .autograd import Call, run_stage
from .errors import InputError
from .running import Running
from .stage import Signature, Stage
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
    patches.refresh()
    stock = leaves.NORMS[len(sides) - 1], nn.ReLU, leaves.CONVS[len(sides) - 1]
    patched = [eligibility.patch_of(cls).startswith("torch.") for cls in stock]  # its functions
    if eligibility.obstacle(x) is None and leaves.is_plain(conv_weight) and not any(patched):
        validation.check_rank(x, len(sides))
        validation.check_channels(x, conv_weight.shape[1], x.shape[1])
        validation.check_weight(x, conv_weight)
        reader, channels = eligibility.Reader(x), x.shape[1]
        try:
            unit = reader.normalisation(
                channels, bn_weight, bn_bias, running_mean, running_var, training, eps
            )
            unit = reader.convolution(unit, channels, conv_weight, None)
            options = reader.options()
        except Ineligible:
            pass
        else:
            running = None
            if training and running_mean is not None and running_var is not None:
                running = Running(running_mean, running_var, None, momentum)
            stage = Stage((), (unit,), None, options)
            last, _ = layouts.after(stage, Signature.of(x), layouts.Layout.of(x), x.is_cpu)
            stage = stage._replace(options=options._replace(channels_last=last))
            return run_stage(Call.of(stage, reader.grid, channels, [running]), x)
    y = functional.batch_norm(
        x, running_mean, running_var, bn_weight, bn_bias, training, momentum, eps
    )
    conv = (functional.conv1d, functional.conv2d, functional.conv3d)[len(sides) - 1]
    return conv(functional.relu(y, True), conv_weight, padding=[side // 2 for side in sides])
