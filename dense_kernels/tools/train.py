"""Trains a DenseNet by the paper's recipe, alone or under `torchrun`."""

import contextlib
import dataclasses
import gc
import importlib
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from ..errors import CheckpointError
from . import catalog
from .data import Data
from .precision import PRECISIONS

RATE, FINE_TUNING_RATE = 0.1, 0.01


@dataclasses.dataclass(frozen=True)
class Recipe:
    """SGD with Nesterov momentum 0.9 and weight decay 1e-4; the rate falls tenfold at 50% and 75%."""

    model: str
    epochs: int
    batch: int
    rate: float
    precision: str
    seed: int
    stock: bool
    weights: str | None = None

    def __post_init__(self) -> None:
        catalog.choose("precision", self.precision, PRECISIONS)
        if self.epochs < 1 or self.batch < 1 or not 0 < self.rate < math.inf:
            raise ValueError(
                f"expected positive epochs, batch and rate, got {self.epochs}, {self.batch} and {self.rate}"
            )

    def rate_at(self, progress: float) -> float:
        return self.rate * 0.1 ** ((progress >= 0.5) + (progress >= 0.75))


@contextlib.contextmanager
def joined_processes(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, joins the group for a while. Yields this process's device.

    A group's threads run until nothing holds it, and abort a process that exits while one is still
    freeing a tensor. So no `Trainer` may outlive this context.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    importlib.import_module("torch.distributed.nn")  # later, its default arguments hold the group
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    gc.collect()
    dist.destroy_process_group()


def _diverged(symptom: str) -> ValueError:
    return ValueError(f"training diverged: {symptom}; try a smaller --rate")


def _shifted_and_mirrored(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    margin = min(height, width) // 8
    padded = functional.pad(images, [margin] * 4)
    corners = torch.randint(2 * margin + 1, (count, 2)).tolist()
    crops = torch.stack(
        [
            image[:, y : y + height, x : x + width]
            for image, (y, x) in zip(padded, corners, strict=True)
        ]
    )
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, crops.flip(3), crops)


def channel_statistics(dataset: Any, stride: int = 1) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of each channel, over every `stride`th image."""
    indices, moments = torch.arange(0, len(dataset), stride), []
    for chunk in indices.split(max(1, 2**22 // dataset[0][0].numel())):
        images = Trainer.fetch(dataset, chunk)[0].double()
        moments.append(torch.stack(torch.var_mean(images, (2, 3), correction=0)))
    variances, means = torch.cat(moments, 1)
    variance = variances.mean(0) + means.var(0, correction=0)
    return means.mean(0).float(), variance.sqrt().float()


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        data: Data,
        device: torch.device,
        memory_efficient: bool,
        resuming: bool = False,
    ) -> None:
        self.recipe, self.data, self.device = recipe, data, device
        self.precision = PRECISIONS[recipe.precision]
        self.rank, self.ranks = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        # The last, partial batch of an epoch is dropped: BN cannot take a single value.
        self.batch = min(recipe.batch, len(data.train))
        self.steps = len(data.train) // self.batch
        if self.batch < self.ranks:
            raise ValueError(
                f"expected a batch of at least {self.ranks}, one for each process, got {self.batch}"
            )
        self.mean, std = channel_statistics(data.train)
        self.std = std.where(std > 0, 1)

        torch.manual_seed(recipe.seed)
        try:
            model = catalog.build(
                recipe.model,
                memory_efficient,
                None if resuming else recipe.weights,
                in_channels=len(self.mean),
                num_classes=len(data.classes),
            )
        except CheckpointError as error:  # often the default --model, left by mistake
            raise CheckpointError(f"--weights for --model {recipe.model}: {error}") from error
        # A user's own model is not built for the data: one for colour gets grey three times.
        first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
        if len(self.mean) == 1 and first is not None and first.in_channels == 3:
            self.mean, self.std = self.mean.repeat(3), self.std.repeat(3)
        if recipe.stock:
            model = catalog.stock_twin(recipe.model, model)
        self.model = self.parallel = model.to(device, self.precision.parameters)
        if self.ranks > 1:
            self.parallel = nn.parallel.DistributedDataParallel(model)
            if not recipe.stock:  # only now, because DDP refuses SyncBatchNorm on a CPU
                nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.optimiser = torch.optim.SGD(
            model.parameters(), recipe.rate, 0.9, weight_decay=1e-4, nesterov=True, foreach=True
        )
        self.scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "fp16")
        self.losses: list[list[float]] = []  # for each finished epoch, each step's

    @staticmethod
    def fetch(dataset: Any, indices: Tensor) -> list[Tensor]:
        return default_collate([dataset[index] for index in indices.tolist()])

    def logits(self, model: nn.Module, images: Tensor, augmented: bool) -> Tensor:
        x = (images - self.mean[:, None, None]) / self.std[:, None, None]
        x = _shifted_and_mirrored(x) if augmented else x
        with self.precision.autocast(self.device):
            logits: Tensor = model(x.to(self.device, self.precision.parameters))
        classes = len(self.data.classes)
        if not isinstance(logits, Tensor) or logits.dim() != 2 or logits.shape[1] < classes:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"expected the model to score {classes} classes, got {got}")
        return logits.float()

    def total(self, value: Tensor) -> float:
        if self.ranks > 1:
            dist.all_reduce(value)
        return float(value)

    def epoch(self) -> Iterator[float]:
        """Trains the next epoch, and yields each step's loss. Its randomness owes nothing to the last."""
        number = len(self.losses)
        torch.manual_seed(self.recipe.seed * 1_000_003 + number)
        order = torch.randperm(len(self.data.train))
        torch.manual_seed(int(torch.randint(2**62, ())) + self.rank)
        self.model.train()
        losses = []
        for step, indices in enumerate(order.split(self.batch)[: self.steps]):
            self.optimiser.param_groups[0]["lr"] = self.recipe.rate_at(
                (number + step / self.steps) / self.recipe.epochs
            )
            images, labels = self.fetch(self.data.train, indices[self.rank :: self.ranks])
            logits = self.logits(self.parallel, images, self.data.augmented)
            share = (
                functional.cross_entropy(logits, labels.to(self.device), reduction="sum")
                / self.batch
            )
            self.optimiser.zero_grad()
            self.scaler.scale(share * self.ranks).backward()
            self.scaler.step(self.optimiser)
            self.scaler.update()
            losses.append(self.total(share.detach()))
            if not math.isfinite(losses[-1]):
                raise _diverged(f"the loss is {losses[-1]} in epoch {number + 1}, step {step + 1}")
            yield losses[-1]
        # The last step can break a model whose loss was still finite.
        running = [value for name, value in self.model.named_buffers() if "running_" in name]
        if not all(value.isfinite().all() for value in (*self.model.parameters(), *running)):
            raise _diverged(f"the model's values are not finite after epoch {number + 1}")
        self.losses.append(losses)

    @torch.no_grad()
    def accuracy(self) -> float:
        self.model.eval()
        correct = torch.zeros((), dtype=torch.int64, device=self.device)
        for indices in torch.arange(len(self.data.test)).split(self.batch)[self.rank :: self.ranks]:
            images, labels = self.fetch(self.data.test, indices)
            correct += (
                self.logits(self.model, images, False).argmax(1) == labels.to(self.device)
            ).sum()
        return self.total(correct) / len(self.data.test)
