"""MONAI's 3D DenseNet-121, for `dense-kernels bench --model benchmarks.monai_net:make`."""

from monai.networks.nets import DenseNet121
from torch import nn


def make() -> nn.Module:
    return DenseNet121(spatial_dims=3, in_channels=1, out_channels=2)
