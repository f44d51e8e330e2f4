"""The fused BN-ReLU-Conv as a function."""

from torch import Tensor, nn
from torch.nn import functional

from .autograd.running_stats import Running
from .dispatch import layouts, obstacles, patches, stock_modules, validation
from .dispatch.descriptions import Ineligible
from .dispatch.matcher import Matcher
from .errors import InputError
from .kernels.activations import RELU
from .kernels.protocol import Window
from .schedule.stage import Convolution, Normalisation, Signature, Unit
from .torch_internals import is_plain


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
    that are given are updated in place. Kernel sides must be odd.
    """
    sides = conv_weight.shape[2:]
    if not 1 <= len(sides) <= 3 or any([side % 2 == 0 for side in sides]):  # noqa: C419
        raise InputError(
            "expected a conv_weight with one to three kernel axes of odd size, "
            f"got shape {tuple(conv_weight.shape)}"
        )
    patches.refresh()
    stock = stock_modules.NORMS[len(sides) - 1], nn.ReLU, stock_modules.CONVS[len(sides) - 1]
    patched = [obstacles.patch_of(cls).startswith("torch.") for cls in stock]  # its functions
    if obstacles.obstacle(x) is None and is_plain(conv_weight) and not any(patched):
        validation.check_input(x, conv_weight)
        matcher, running = Matcher(x), None
        if training and running_mean is not None and running_var is not None:
            running = Running(running_mean, running_var, None, momentum)
        try:
            given = Normalisation(bn_weight, bn_bias, running_mean, running_var, eps)
            norm = matcher.normalisation(x.shape[1], given, training)
            own = Convolution(conv_weight, None, Window.keeping_size(sides))
            unit = Unit(norm, RELU, matcher.convolution(x.shape[1], own))
            stage, call, _ = matcher.lone(unit, running)
        except Ineligible:
            pass
        else:
            last, _ = layouts.after(stage, Signature.of(x), layouts.Layout.of(x), x.is_cpu)
            return call.run(x, last)
    y = functional.batch_norm(
        x, running_mean, running_var, bn_weight, bn_bias, training, momentum, eps
    )
    conv = (functional.conv1d, functional.conv2d, functional.conv3d)[len(sides) - 1]
    return conv(functional.relu(y, True), conv_weight, padding=[side // 2 for side in sides])
