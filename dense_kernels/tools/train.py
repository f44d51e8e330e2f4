"""Trains a DenseNet by the paper's recipe, alone or under `torchrun`."""

import contextlib
import dataclasses
import gc
import importlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from ..files import replacing
from ..weights import read_checkpoint
from . import catalog
from .data import Data
from .precision import PRECISIONS

CHECKPOINT_FORMAT = 1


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

    def __post_init__(self) -> None:
        catalog.choose("precision", self.precision, PRECISIONS)
        if self.epochs < 1 or self.batch < 1 or not self.rate > 0:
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


class Trainer:
    def __init__(
        self, recipe: Recipe, data: Data, device: torch.device, memory_efficient: bool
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
        sample = self.fetch(
            data.train, torch.arange(0, len(data.train), math.ceil(len(data.train) / 512))
        )[0]
        self.std, self.mean = torch.std_mean(sample.float(), (0, 2, 3), keepdim=True)
        self.std.clamp_(min=1)

        torch.manual_seed(recipe.seed)
        model = catalog.build(
            recipe.model, memory_efficient, in_channels=sample.shape[1], num_classes=data.classes
        )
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
        x = (images - self.mean) / self.std
        x = _shifted_and_mirrored(x) if augmented else x
        with self.precision.autocast(self.device):
            logits: Tensor = model(x.to(self.device, self.precision.parameters))
        if logits.dim() != 2 or logits.shape[1] < self.data.classes:
            raise ValueError(
                f"expected the model to score {self.data.classes} classes, got shape {tuple(logits.shape)}"
            )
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
            yield losses[-1]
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

    def _identity(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it continues."""
        images = [len(self.data.train), *self.data.train[0][0].shape]
        return dataclasses.asdict(self.recipe) | {
            "images": images,
            "mean": self.mean.flatten().round(decimals=2).tolist(),
            "processes": self.ranks,
        }

    def save(self, path: Path) -> None:
        state = {
            "format": CHECKPOINT_FORMAT,
            "run": self._identity(),
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scaler": self.scaler.state_dict(),
            "losses": self.losses,
            "normalisation": {"mean": self.mean.flatten(), "std": self.std.flatten()},
        }
        if self.rank == 0:
            with replacing(path) as partial:
                torch.save(state, partial)

    def resume(self, path: Path) -> None:
        state = read_checkpoint(path)
        if not isinstance(state, dict) or state.get("format") != CHECKPOINT_FORMAT:
            raise ValueError(
                f"{path} is not a checkpoint of `dense-kernels train` in format {CHECKPOINT_FORMAT}"
            )
        for name, value in self._identity().items():
            if state["run"][name] != value:
                raise ValueError(
                    f"{path} is from a run with {name} {state['run'][name]}, and this one has {value}"
                )
        self.model.load_state_dict(state["model"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.scaler.load_state_dict(state["scaler"])
        self.losses = state["losses"]
