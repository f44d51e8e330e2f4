"""Trains MONAI's 3D DenseNet121 through `dk.fuse`, to tell whether a volume holds a bright ball.

    python examples/monai_3d.py --out run

The volumes are generated. For your own, list {"image": path, "label": n} and put MONAI's
`LoadImaged` first among the transforms. It prints the memory of a step before and after fusing, and
writes model.pt, which plain MONAI loads. It needs `pip install monai`.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.networks.nets import DenseNet121
from torch.nn import functional

import dense_kernels as dk


def make_volumes(count: int, size: int) -> list[dict[str, Any]]:
    axis = torch.linspace(0, 1, size)
    positions = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), -1)
    volumes = []
    for index in range(count):
        ball = (positions - (0.3 + 0.4 * torch.rand(3))).norm(dim=-1) < 0.25
        label = index % 2
        volumes.append(
            {"image": torch.randn(1, size, size, size) + 3 * label * ball, "label": label}
        )
    return volumes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--size", type=int, default=64, help="a volume's side, at least 32")
    parser.add_argument("--count", type=int, default=64, help="volumes to train on")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    options.out.mkdir(parents=True, exist_ok=True)

    scale = transforms.NormalizeIntensityd("image")
    augment = transforms.Compose([scale, transforms.RandFlipd("image", prob=0.5)])
    augment.set_random_state(0)
    training = Dataset(make_volumes(options.count, options.size), augment)
    held_out = Dataset(make_volumes(16, options.size), scale)

    model = DenseNet121(spatial_dims=3, in_channels=1, out_channels=2).to(options.device)
    example = torch.randn(options.batch, 1, *[options.size] * 3, device=options.device)
    before = dk.profile_memory(model, example).peak_bytes
    dk.fuse(model)  # the only line that training needs
    after = dk.profile_memory(model, example).peak_bytes
    print(dk.explain(model, example))
    print(f"peak memory of a step: {before / 1e6:.0f} MB before, {after / 1e6:.0f} MB after")

    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    loader = DataLoader(training, batch_size=options.batch, shuffle=True, drop_last=True)
    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in loader:
            logits = model(batch["image"].to(options.device))
            loss = functional.cross_entropy(logits, batch["label"].to(options.device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    torch.save(model.state_dict(), options.out / "model.pt")

    model.eval()
    correct = 0
    with torch.no_grad():
        for batch in DataLoader(held_out, batch_size=options.batch):
            answers = model(batch["image"].to(options.device)).argmax(1).cpu()
            correct += int((answers == batch["label"]).sum())
    print(f"held-out accuracy: {correct / len(held_out):.0%}")


if __name__ == "__main__":
    main()
