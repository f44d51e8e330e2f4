"""Run by two processes under torchrun. Together they must equal one stock model on the whole batch."""

import copy
import os
import warnings
from unittest import mock

import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dense_kernels as dk
from tests.support import assert_same, images, state_after_step, twins

warnings.simplefilter("error", dk.SlowPathWarning)
dist.init_process_group("gloo")
rank = dist.get_rank()


def pairs():
    torch.manual_seed(0)
    yield *twins("built"), nn.SyncBatchNorm.convert_sync_batchnorm
    yield *twins("converted"), nn.SyncBatchNorm.convert_sync_batchnorm
    stock = timm.models.DenseNet(8, (2, 2), num_classes=5)
    yield (
        dk.fuse(copy.deepcopy(stock), memory_efficient=True),
        stock,
        timm.layers.convert_sync_batchnorm,
    )


def check_sync_batch_norm(ours, stock, convert, sizes, dtype, hooked=None):
    x, model = images(sum(sizes)).to(dtype), convert(copy.deepcopy(ours).to(dtype))
    y, gradients, buffers = state_after_step(copy.deepcopy(stock).to(dtype), x)
    if hooked is not None and rank == 0:
        model.get_submodule(hooked).register_forward_hook(lambda *_: None)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        found = state_after_step(model, x.split(sizes)[rank])
    for gradient in found[1].values():
        dist.all_reduce(gradient)
    expected = (y.split(sizes)[rank], gradients, buffers)
    if dtype == torch.float64:
        assert_same(found, expected)
    else:
        torch.testing.assert_close(found, expected, rtol=3e-4, atol=3e-4)
    # As stock's: for each BN in turn, a mean and an inverse deviation for each channel, and a count.
    widths = [2 * len(buffer) + 1 for name, buffer in buffers.items() if name.endswith("mean")]
    assert [len(call.args[1]) for call in gather.call_args_list] == widths


def check_wrapper(ours, stock, wrap):
    x, model, stock = (
        images(5).double().split([2, 3]),
        copy.deepcopy(ours).double(),
        copy.deepcopy(stock).double(),
    )
    wrapped = wrap(model)
    for _ in range(2):
        wrapped(x[rank]).square().sum().backward()
        for part in x:
            (stock(part).square().sum() / 2).backward()
    found = [
        p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad
        for p in model.parameters()
    ]
    assert_same(found, [p.grad for p in stock.parameters()])


def shard_blocks(model):
    mesh = init_device_mesh("cpu", (2,))
    parts = model.features.denseblock1, model.features.denseblock2, model
    try:
        fully_shard(twins()[1].features.denseblock1, mesh=mesh)
    except ValueError:  # torch 2.11 shards no ModuleDict, and so not torchvision's block either
        parts = model.features, model
    for part in parts:
        fully_shard(part, mesh=mesh)
    return model


def shard_layers(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.features.denseblock1.children(), model):
        fully_shard(part, mesh=mesh)
    return model


for ours, stock, convert in pairs():
    for sizes, dtype in (([1, 4], torch.float64), ([3, 0], torch.float64), ([2, 3], torch.float32)):
        check_sync_batch_norm(ours, stock, convert, sizes, dtype)
    check_wrapper(ours, stock, nn.parallel.DistributedDataParallel)
    check_wrapper(ours, stock, shard_blocks)
    with warnings.catch_warnings(action="ignore", category=dk.SlowPathWarning):
        check_wrapper(ours, stock, shard_layers)
        for name, _ in stock.named_modules():
            if "denselayer1" not in name:
                check_sync_batch_norm(ours, stock, convert, [2, 3], torch.float64, name)
print("agreed", flush=True)
dist.barrier()
# FSDP keeps the group's threads alive, and one that frees a tensor during shutdown aborts Python.
os._exit(0)
