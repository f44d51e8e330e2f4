"""Densely connected nets other than the plain DenseNet, in stock modules and as people write them.

Each function without arguments serves `dense-kernels bench --model benchmarks.relatives:NAME`.
"""

from collections.abc import Sequence

import torch
import torchvision
from monai.networks.nets import DenseNet121
from torch import Tensor, nn
from torch.nn import functional


class ResidualDenseBlock(nn.Module):
    """ESRGAN's (Wang et al., 2018): biased convolutions and LeakyReLU, closed by one more."""

    def __init__(self, features: int, growth: int, layers: int = 4) -> None:
        super().__init__()
        widths = [features + n * growth for n in range(layers + 1)]
        self.convs = nn.ModuleList(nn.Conv2d(width, growth, 3, padding=1) for width in widths[:-1])
        self.closing = nn.Conv2d(widths[-1], features, 3, padding=1)
        self.activation = nn.LeakyReLU(0.2, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        seen = [x]
        for conv in self.convs:
            seen.append(self.activation(conv(torch.cat(seen, 1) if len(seen) > 1 else x)))
        return self.closing(torch.cat(seen, 1)) * 0.2 + x


class ResidualInResidualDenseBlock(nn.Module):
    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        self.first, self.second, self.third = (
            ResidualDenseBlock(features, growth) for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.third(self.second(self.first(x))) * 0.2 + x


class Esrgan(nn.Module):
    """Enlarges an image four times."""

    def __init__(self, features: int = 64, growth: int = 32, blocks: int = 23) -> None:
        super().__init__()
        self.head = nn.Conv2d(3, features, 3, padding=1)
        self.body = nn.Sequential(
            *(ResidualInResidualDenseBlock(features, growth) for _ in range(blocks))
        )
        self.trunk, self.twice, self.four_times, self.refine = (
            nn.Conv2d(features, features, 3, padding=1) for _ in range(4)
        )
        self.last = nn.Conv2d(features, 3, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.head(x)
        x = x + self.trunk(self.body(x))
        for conv in (self.twice, self.four_times):
            x = functional.leaky_relu(conv(functional.interpolate(x, scale_factor=2.0)), 0.2, True)
        return self.last(functional.leaky_relu(self.refine(x), 0.2, True))


def _unit(inputs: int, outputs: int, side: int, drop_rate: float) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, side, padding=side // 2)
    return [nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), conv, nn.Dropout2d(drop_rate)]


class TiramisuBlock(nn.Module):
    def __init__(
        self, inputs: int, growth: int, layers: int, only_new: bool, drop_rate: float = 0.2
    ) -> None:
        super().__init__()
        self.only_new = only_new
        self.layers = nn.ModuleList(
            nn.Sequential(*_unit(inputs + n * growth, growth, 3, drop_rate)) for n in range(layers)
        )

    def forward(self, x: Tensor) -> Tensor:
        made = []
        for layer in self.layers:
            made.append(layer(x))
            x = torch.cat([x, made[-1]], 1)
        return torch.cat(made, 1) if self.only_new else x


class Tiramisu(nn.Module):
    """FC-DenseNet (Jégou et al., 2017). Each side of its input is a multiple of 2 ** len(depths)."""

    def __init__(
        self, depths: Sequence[int] = (4, 5, 7, 10, 12), middle: int = 15, growth: int = 16,
        drop_rate: float = 0.2,
    ) -> None:  # fmt: skip
        super().__init__()
        self.head = nn.Conv2d(3, width := 3 * growth, 3, padding=1)
        self.down, self.shrink, self.enlarge, self.up = (nn.ModuleList() for _ in range(4))
        skips = []
        for depth in depths:
            self.down.append(TiramisuBlock(width, growth, depth, False, drop_rate))
            skips.append(width := width + depth * growth)
            self.shrink.append(nn.Sequential(*_unit(width, width, 1, drop_rate), nn.MaxPool2d(2)))
        self.middle, new = TiramisuBlock(width, growth, middle, True, drop_rate), middle * growth
        for depth in reversed(depths):
            self.enlarge.append(nn.ConvTranspose2d(new, new, 3, 2, 1, 1))
            width, new = new + skips.pop(), depth * growth
            self.up.append(TiramisuBlock(width, growth, depth, bool(skips), drop_rate))
        self.last = nn.Conv2d(width + new, 12, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.head(x), []
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x))
            x = shrink(skips[-1])
        x = self.middle(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skips.pop()], 1))
        return self.last(x)


def esrgan() -> nn.Module:
    return Esrgan()


def fc_densenet103() -> nn.Module:
    return Tiramisu()


def dilated() -> nn.Module:
    """DenseNet-121 with an output stride of 8."""
    model = torchvision.models.densenet121()
    for number, step in ((3, 2), (4, 4)):
        model.get_submodule(f"features.transition{number - 1}").pool = nn.Identity()
        for layer in model.get_submodule(f"features.denseblock{number}").children():
            layer.conv2.dilation = layer.conv2.padding = (step, step)
    return model


def _monai(**options: object) -> nn.Module:
    return DenseNet121(**{"spatial_dims": 2, "in_channels": 3, "out_channels": 2} | options)  # type: ignore[arg-type]


def leaky() -> nn.Module:
    return _monai(act=("leakyrelu", {"inplace": True}))


def gelu() -> nn.Module:
    return _monai(act="gelu")


def prelu() -> nn.Module:
    return _monai(act="prelu")


def group_norm() -> nn.Module:
    return _monai(norm=("group", {"num_groups": 8}))


def instance_norm() -> nn.Module:
    return _monai(norm="instance")


def instance_norm_3d() -> nn.Module:
    return _monai(spatial_dims=3, in_channels=1, norm="instance")


def grouped() -> nn.Module:
    """DenseNet-121 with 5x5 convolutions in four groups, as in HoVer-Net's decoder."""
    model = torchvision.models.densenet121()
    for layer in [module for module in model.modules() if hasattr(module, "conv2")]:
        layer.conv2 = nn.Conv2d(128, 32, 5, padding=2, groups=4, bias=False)
    return model
