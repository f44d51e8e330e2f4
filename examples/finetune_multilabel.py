"""Fine-tunes a pretrained DenseNet-121 on grey pictures that have several labels each.

    python examples/finetune_multilabel.py --labels scans/labels.csv --out run

The CSV file has a header. Each row holds a picture's path, relative to that file, and then a 0 or 1
for each finding. Without --labels, the program draws pictures of shapes to learn from.

It prints each finding's AUROC on a fifth of the pictures, which it does not train on. That fifth is
chosen at random: if several pictures show one patient, split them by patient instead. It writes
model.pt, and gradcam.png, which shows where the model sees each finding. It needs the `cli` extra.
"""

import argparse
import csv
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import dense_kernels as dk
from dense_kernels.tools.pictures import read_picture


def draw_shapes(folder: Path, count: int, size: int) -> Path:
    """Writes noisy 16-bit pictures with up to three shapes each, and returns their CSV file."""
    folder.mkdir(exist_ok=True)
    axis, rows = torch.linspace(0, 1, size), [["file", "disc", "ring", "cross"]]
    for index in range(count):
        clouds = functional.interpolate(torch.rand(1, 1, 5, 5), size, mode="bicubic")[0, 0]
        picture = 0.2 + 0.25 * clouds + 0.04 * torch.randn(size, size)
        present = torch.randint(2, (3,)).tolist()
        quarters = torch.tensor([[0.25, 0.25], [0.25, 0.75], [0.75, 0.25], [0.75, 0.75]])
        centres = quarters[torch.randperm(4)] + 0.16 * (torch.rand(4, 2) - 0.5)
        for shape, (top, left) in enumerate(centres[:3]):
            down, across = (axis[:, None] - top).abs(), (axis - left).abs()
            radius = torch.hypot(down, across)
            disc, ring = radius < 0.09, (radius - 0.11).abs() < 0.02
            cross = (radius < 0.13) & (torch.minimum(down, across) < 0.02)
            picture += 0.3 * present[shape] * (disc, ring, cross)[shape]
        pixels = (picture.clamp(0, 1) * 65535).numpy().astype("uint16")
        Image.fromarray(pixels).save(folder / f"{index}.png")
        rows.append([f"{index}.png", *map(str, present)])
    with open(folder / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "labels.csv"


def read_pictures(table: Path, size: int) -> tuple[list[str], Tensor, Tensor]:
    """The findings' names, the pictures as [N, 1, size, size], and their labels."""
    with open(table, newline="", encoding="utf-8-sig") as file:
        header, *rows = filter(any, ([cell.strip() for cell in row] for row in csv.reader(file)))
    for row in rows:
        if len(row) != max(len(header), 2) or not {*row[1:]} <= {
            "0",
            "1",
            "0.0",
            "1.0",
        }:
            raise SystemExit(
                f"{table}: expected a path and then a 0 or 1 for each finding, with commas between, got {row}"
            )
    pictures = [read_picture(table.parent / row[0], (size, size), widen=True) for row in rows]
    labels = [[float(cell) for cell in row[1:]] for row in rows]
    grey = [picture.mean(0, keepdim=True) for picture in pictures]
    return header[1:], torch.stack(grey), torch.tensor(labels)


def grad_cam(model: dk.DenseNet, picture: Tensor, finding: int) -> Tensor:
    """The last feature maps, each weighted by its mean gradient, at the picture's size."""
    maps = model.features(picture[None]).relu()
    logit = model.classifier(maps.mean((2, 3)))[0, finding]
    (gradient,) = torch.autograd.grad(logit, maps)
    heat = (gradient.mean((2, 3), keepdim=True) * maps.detach()).sum(1, keepdim=True).relu()
    return functional.interpolate(heat, picture.shape[1:], mode="bilinear")[0, 0].cpu()


def plot(model: dk.DenseNet, picture: Tensor, findings: list[str], path: Path) -> None:
    with torch.no_grad():
        chances = model(picture[None])[0].sigmoid()
    likeliest = chances.argsort(descending=True)[:4].tolist()
    figure = Figure((3 * len(likeliest) + 3, 3.3), layout="constrained")
    panels = figure.subplots(1, len(likeliest) + 1)
    for panel in panels:
        panel.imshow(picture[0].numpy(force=True), cmap="gray")
        panel.set_axis_off()
    panels[0].set_title("a held-out picture")
    for panel, finding in zip(panels[1:], likeliest, strict=True):
        heat = grad_cam(model, picture, finding).numpy()
        panel.imshow(heat, cmap="inferno", alpha=0.55, vmin=0)
        panel.set_title(f"{findings[finding]}: {chances[finding]:.0%}")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--labels", type=Path, help="the CSV file")
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--weights", default="timm/densenet121.tv_in1k")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--count", type=int, default=320, help="pictures to draw without --labels")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    options.out.mkdir(parents=True, exist_ok=True)

    table = options.labels or draw_shapes(options.out / "shapes", options.count, options.size)
    findings, pictures, labels = read_pictures(table, options.size)
    held_out, training = torch.randperm(len(labels)).tensor_split([len(labels) // 5])
    std, mean = torch.std_mean(pictures[training])
    pictures = (pictures - mean) / std
    loader = DataLoader(
        TensorDataset(pictures[training], labels[training]),
        min(options.batch, len(training)),
        shuffle=True,
        drop_last=True,
    )

    # The classifier is new, and the first convolution is summed over red, green and blue.
    model = dk.densenet121(options.weights, num_classes=len(findings), in_channels=1)
    model.to(options.device)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-4)
    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for x, y in loader:
            logits = model(x.to(options.device))
            loss = functional.binary_cross_entropy_with_logits(logits, y.to(options.device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    saved = {"model": model.state_dict(), "findings": findings, "mean": mean, "std": std}
    torch.save(saved, options.out / "model.pt")

    model.eval()
    pictures, labels = pictures[held_out], labels[held_out]
    with torch.no_grad():
        scores = torch.cat([model(x.to(options.device)) for x in pictures.split(options.batch)])
    for name, truth, score in zip(findings, labels.T, scores.cpu().T, strict=True):
        print(f"AUROC of {name}: {roc_auc_score(truth, score):.3f}")
    busiest = pictures[labels.sum(1).argmax()].to(options.device)
    plot(model, busiest, findings, options.out / "gradcam.png")


if __name__ == "__main__":
    main()
