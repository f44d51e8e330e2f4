"""Random models, whose tensors are exactly as large as they must be. test_builds.py runs this."""

import os
import random
import sys

import torch

import dense_kernels as dk
from dense_kernels.kernels import cpu, native

assert native.library("cpu").handle._name.startswith(sys.argv[1])
torch.backends.mkldnn.enabled = False
draw = random.Random(0)
for level in cpu.supported_levels():
    os.environ["DENSE_KERNELS_CPU_LEVEL"] = level
    for turn in range(36):
        dk.kernels._forced = "library" if turn % 6 == 0 else "cpu"
        torch.set_num_threads(draw.choice([1, 2, 3]))
        axes, dtype = (
            draw.randint(1, 3),
            draw.choice([torch.float32, torch.bfloat16, torch.float16]),
        )
        channels, stem = (
            draw.randint(1, 90),
            draw.choice([slice(1, None), slice(4, None), slice(4, 5)]),
        )
        model = (
            dk.DenseNet(
                draw.randint(1, 37),
                (2, 1),
                channels,
                draw.randint(1, 4),
                memory_efficient=draw.random() < 0.3,
                spatial_dims=axes,
                bottleneck=draw.random() < 0.7,
            )
            .to(dtype)
            .train(draw.random() < 0.8)
        )
        sizes = [draw.randint(3, (400, 30, 9)[axes - 1]) for _ in range(axes)]
        x = torch.randn(draw.randint(2, 3), *sizes, channels).to(dtype).movedim(-1, 1)
        x = (x if draw.random() < 0.5 else x.contiguous()).requires_grad_()
        head = torch.nn.ReLU(), dk.modules.for_axes(dk.dispatch.stock_modules.GLOBAL_POOLS, axes)(1)
        fused = model.features[stem].extend(head)
        fused(x).float().square().mean().backward()
        assert x.grad.shape == x.shape

        first = model.features.conv0 = type(model.features.conv0)(
            draw.randint(1, 5), channels, *[draw.randint(1, n) for n in (7, 3)], 3, bias=False
        ).to(dtype)
        image = torch.randn(2, *sizes, first.in_channels).to(dtype).movedim(-1, 1)
        image = image if draw.random() < 0.5 else image.contiguous()
        model.features[:4](image).float().square().mean().backward()
        assert first.weight.grad.shape == first.weight.shape
        served = dk.freeze(model.features[: draw.choice([4, 5])])
        assert served(image).isfinite().all()

    # Wide bottlenecks and images have kernels of their own.
    for _ in range(4):
        torch.set_num_threads(draw.choice([1, 2, 3]))
        dtype, channels = draw.choice([torch.float32] * 2 + [torch.bfloat16]), draw.randint(1, 200)
        block = dk.DenseBlock(2, channels, 4, draw.randint(17, 60)).to(dtype)
        block.denselayer2.conv2.dilation = block.denselayer2.conv2.padding = draw.choices(
            (1, 2, 5), k=2
        )
        block.denselayer2.relu1 = torch.nn.LeakyReLU()
        x = torch.randn(3, channels, draw.randint(26, 33), draw.randint(27, 40)).to(dtype)
        block(x.requires_grad_()).float().square().mean().backward()
        with torch.no_grad():
            assert torch.equal(block.eval()(x[:1]), dk.freeze(block)(x[:1]))
print("clean")
