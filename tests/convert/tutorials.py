"""DenseNets as people write their own."""

import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, inputs, growth, new_first=False, bias=False, drop_rate=0.0):
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, 2 * growth, 1, bias=bias)
        self.bn2, self.conv2 = (
            nn.BatchNorm2d(2 * growth),
            nn.Conv2d(2 * growth, growth, 3, padding=1, bias=bias),
        )
        self.new_first, self.drop_rate = new_first, drop_rate

    def new(self, x):
        y = self.conv2(functional.relu(self.bn2(self.conv1(self.bn1(x).relu()))))
        return functional.dropout(y, self.drop_rate) if self.drop_rate and self.training else y

    def forward(self, x):
        return torch.cat([self.new(x), x] if self.new_first else (x, self.new(x)), dim=1)


class Transition(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.bn, self.conv = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return functional.avg_pool2d(self.conv(functional.relu(self.bn(x))), 2)


def block(inputs=8, layer=Layer, **options):
    return nn.Sequential(*(layer(inputs + 6 * n, 6, **options) for n in range(3)))


class Net(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.dense1, self.trans1, self.dense2 = (
            block(8, **options),
            Transition(26, 13),
            block(13, **options),
        )
        self.bn, self.linear = nn.BatchNorm2d(31), nn.Linear(31, 20)

    def forward(self, x):
        x = self.dense2(self.trans1(self.dense1(self.stem(x))))
        x = functional.avg_pool2d(functional.relu(self.bn(x)), x.size(2))
        return self.linear(x.view(x.size(0), -1))
