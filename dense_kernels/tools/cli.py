"""The command line: options in, tables and files out."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

import dense_kernels as dk

from ..kernels import verdicts
from . import (
    bench,
    catalog,
    check,
    checkpoints,
    contestants,
    data,
    limits,
    memory,
    plots,
    results,
    tables,
    train,
    tune,
)
from .catalog import Workload
from .precision import AUTOCAST, PRECISIONS

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    help="Fused, memory-lean DenseNets.",
)

_MODELS = (
    "densenet121 (or 161, 169, 201, 264), {basic,b,c,bc}-DEPTH-GROWTH such as bc-100-12, "
    "or a function that returns your own: file.py:function or package.module:function."
)
Model = Annotated[str, typer.Option(help=_MODELS)]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write the results into this folder.")
]
Batch = Annotated[int, typer.Option("--batch", "--batch-size", help="Images in a step.")]
Size = Annotated[str | None, typer.Option(help="224, or 96x96x64. [default: the model's own]")]
Dims = Annotated[int | None, typer.Option(min=1, max=3, help="Spatial dimensions. [default: 2]")]
Channels = Annotated[int, typer.Option(help="Channels of the input.")]
Precision = Annotated[
    str, typer.Option(help=f"{', '.join(PRECISIONS)}. bf16 and fp16 use autocast.")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. [default: cuda if there is one]")
]
Efficient = Annotated[
    bool, typer.Option("--memory-efficient", help="Recompute the bottlenecks in backward.")
]


@contextlib.contextmanager
def _announcing() -> Iterator[Callable[[str], None]]:
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status("") as status:
            yield lambda text: status.update(Text(text))
    else:
        yield lambda text: print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _blaming(model: str, inputs: str) -> Iterator[None]:
    """A user's model that fails is a mistake to mend, whatever it raises."""
    try:
        yield
    except Exception as error:
        if not catalog.is_custom(model) or _mistake(error):
            raise
        raise ValueError(f"{model} failed on {inputs}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _running(work: Workload) -> Iterator[Callable[[str], None]]:
    """Guards the work, and yields a function that says how far it has come."""
    inputs = f"an input of shape {work.shape} (see --channels, --dims and --size)"
    with limits.within_free_memory(work.device), _blaming(work.model, inputs):
        work.require_room()
        with _announcing() as announce:
            yield announce


def _workload(
    model: str, batch: int, size: str | None, dims: int | None, channels: int, precision: str,
    device: str | None, mode: str = "train",
) -> Workload:  # fmt: skip
    sizes, place = catalog.parse_size(size, dims, model), str(catalog.find_device(device))
    return Workload(model, batch, sizes, channels, precision, place, mode)


def _prepare(out: Path | None) -> None:
    """Fails now, rather than after the work."""
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)


@app.command("bench")
def bench_command(
    model: Model = "densenet121",
    batch: Batch = 8,
    size: Size = None,
    dims: Dims = None,
    channels: Channels = 3,
    precision: Precision = "fp32",
    device: Device = None,
    mode: Annotated[str, typer.Option(help=", ".join(catalog.MODES))] = "train",
    peers: Annotated[
        str,
        typer.Option(
            help=f"usual, all, or some of: {', '.join(list(contestants.CONTESTANTS)[1:])}."
        ),
    ] = "usual",
    rounds: Annotated[int, typer.Option(help="Turns that each contestant is timed for.")] = 5,
    compare: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="OLD NEW", help="Compare two bench.json files instead."),
    ] = None,
    out: Out = None,
) -> None:
    """Step time and peak memory, beside the peers."""
    if compare is not None:
        Console().print(tables.comparison_table(*map(bench.read, compare)))
        return
    work = _workload(model, batch, size, dims, channels, precision, device, mode)
    names = contestants.lineup(work, peers)
    with _running(work) as announce:
        _prepare(out)
        result = bench.run(work, names, rounds, announce)
    Console().print(tables.bench_table(result))
    if out is not None:
        results.save(result, out / "bench.json")
        plots.bench_plot(result, out / "bench.png")


@app.command("memory")
def memory_command(
    model: Model = "densenet121",
    batch: Batch = 8,
    size: Size = None,
    dims: Dims = None,
    channels: Channels = 3,
    precision: Precision = "fp32",
    device: Device = None,
    memory_efficient: Efficient = False,
    budget: Annotated[
        str | None, typer.Option(help="Find the largest batch within this, such as 2GB.")
    ] = None,
    depth: Annotated[
        bool, typer.Option(help="Also measure a block's memory against its depth.")
    ] = True,
    out: Out = None,
) -> None:
    """Where a training step's memory goes."""
    work = _workload(model, batch, size, dims, channels, precision, device)
    budget_bytes = None if budget is None else memory.parse_bytes(budget)
    with _running(work) as announce:
        _prepare(out)
        result = memory.run(work, memory_efficient, budget_bytes, depth, announce)
    Console().print(*tables.memory_tables(result))
    if out is not None:
        results.save(result, out / "memory.json")
        plots.memory_plot(result, out / "memory.png")


@app.command("check")
def check_command(
    model: Annotated[str | None, typer.Option(help=f"Also check this model: {_MODELS}")] = None,
    batch: Batch = 4,
    size: Annotated[
        str | None, typer.Option(help="Of the input to --model. [default: a small one]")
    ] = None,
    dims: Dims = None,
    channels: Channels = 3,
    out: Out = None,
) -> None:
    """What was built, and whether it is accurate on this machine."""
    work = None
    if model is not None:
        sizes = catalog.parse_size(size, dims, model, small=True)
        work = Workload(model, batch, sizes, channels, device=str(check.devices()[-1]))
    with (
        warnings.catch_warnings(action="ignore", category=dk.BackendWarning),
        _announcing() if work is None else _running(work) as announce,
    ):
        _prepare(out)
        installation = check.installation()
        outcomes = list(check.outcomes(work, announce))
    for name, state in installation.items():
        print(f"{name}: {state}")
    rows = (
        (f"{o.device} {o.precision}: {o.subject}", "ok" if o.passed else "FAILED", o.detail)
        for o in outcomes
    )
    Console().print(
        tables.table(
            "\nError against float64, over that of stock modules. At most 2 passes.",
            ("", "", ""),
            rows,
        )
    )
    if out is not None:
        found = {
            "installation": installation,
            "outcomes": [outcome._asdict() for outcome in outcomes],
        }
        results.save(
            {"kind": "check", "environment": results.environment("cpu"), **found},
            out / "check.json",
        )
    if failed := sum(not outcome.passed for outcome in outcomes):
        raise ValueError(f"{failed} of {len(outcomes)} checks failed")
    print(f"all {len(outcomes)} checks passed")


@app.command("tune")
def tune_command(
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. [default: each]")] = None,
    precision: Annotated[
        str | None, typer.Option(help="fp32, bf16 or fp16. [default: each]")
    ] = None,
) -> None:
    """Time our convolutions against the library's again, and keep the faster."""
    names = AUTOCAST if precision is None else [catalog.choose("precision", precision, PRECISIONS)]
    for place in check.devices() if device is None else [catalog.find_device(device)]:
        for name in names:
            title, rows = tune.run(place, name)
            headers = ("convolution", "fused, ms", "library, ms", "choice")
            Console().print(tables.table(title, headers, rows) if rows else Text(title))
    print(f"the verdicts are kept in {verdicts.folder()}")


@app.command("explain")
def explain_command(
    model: Model = "densenet121",
    batch: Batch = 2,
    size: Size = None,
    dims: Dims = None,
    channels: Channels = 3,
    precision: Precision = "fp32",
    device: Device = None,
) -> None:
    """Which path each dense block takes in training, and why."""
    work = _workload(model, batch, size, dims, channels, precision, device)
    with _running(work):
        paths = work.explain(work.place(work.build()))
    print(paths)


@app.command("train")
def train_command(
    model: Model = "bc-40-12",
    folder: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DIR",
            help="Fashion-MNIST, CIFAR-10, CIFAR-100, or train/ and test/ image folders. "
            "[default: Debian's Fashion-MNIST, or else scikit-learn's digits]",
        ),
    ] = None,
    epochs: int = 4,
    batch: Batch = 64,
    weights: Annotated[
        str | None,
        typer.Option(help="Fine-tune these: a file, a Hugging Face name, or DEFAULT."),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            "--rate",
            "--lr",
            help=f"The first learning rate. [default: {train.RATE}, "
            f"or {train.FINE_TUNING_RATE} with --weights]",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(help="What image folders are scaled to. [default: the model's own]"),
    ] = None,
    precision: Precision = "fp32",
    device: Device = None,
    memory_efficient: Efficient = False,
    seed: int = 0,
    stock: Annotated[
        bool, typer.Option("--stock", help="Train the same model in stock modules.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue from the checkpoint under --out.")
    ] = False,
    out: Out = None,
) -> None:
    """Train by the paper's recipe, and report the test accuracy."""
    if rate is None:
        rate = train.RATE if weights is None else train.FINE_TUNING_RATE
    recipe = train.Recipe(model, epochs, batch, rate, precision, seed, stock, weights)
    if resume and out is None:
        raise ValueError("--resume needs --out, the folder that holds checkpoint.pt")
    one_picture = _workload(model, 1, size, 2, 1, precision, device)
    one_picture.require_room()
    with (
        contextlib.nullcontext() if out is None else checkpoints.claimed(out, resume) as saved,
        train.joined_processes(catalog.find_device(device)) as place,
    ):
        images = data.load(folder, one_picture.size, checkpoints.is_first_format(saved))
        with _blaming(model, "the images"):
            _train(train.Trainer(recipe, images, place, memory_efficient, resume), out, saved)


def _train(trainer: train.Trainer, out: Path | None, saved: checkpoints.State | None) -> None:
    recipe, images = trainer.recipe, trainer.data
    checkpoint = None if out is None else checkpoints.Checkpoint(out, trainer, saved)
    console = Console(quiet=trainer.rank > 0, markup=False, highlight=False, soft_wrap=True)
    console.print(
        f"training {recipe.model} on {images.name}: {len(images.train)} images, {trainer.device}"
    )
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=console, refresh_per_second=2) as progress:
        task = progress.add_task(
            "", total=recipe.epochs * trainer.steps, completed=len(trainer.losses) * trainer.steps
        )
        while len(trainer.losses) < recipe.epochs:
            label = f"epoch {len(trainer.losses) + 1}/{recipe.epochs}"
            for loss in trainer.epoch():
                progress.update(task, advance=1, description=f"{label}, loss {loss:.3f}")
            if checkpoint is not None:
                checkpoint.save()
            console.print(f"{label}: mean loss {sum(trainer.losses[-1]) / trainer.steps:.4f}")
    accuracy = trainer.accuracy()
    if out is not None and trainer.rank == 0:
        found = {
            "kind": "train",
            "environment": results.environment(str(trainer.device)),
            "recipe": dataclasses.asdict(recipe),
            "data": images.name,
            "classes": images.classes,
            "accuracy": accuracy,
            "losses": trainer.losses,
        }
        results.save(found, out / "train.json")
    console.print(f"test accuracy: {accuracy:.1%}")


def _mistake(error: Exception) -> str | None:
    """What to tell a user who can mend this."""
    if hasattr(error, "format_message"):  # Typer's
        return error.format_message()
    if limits.is_out_of_memory(error):
        return "out of memory; try a smaller --batch or --size"
    mendable = isinstance(error, (ValueError, OSError, ModuleNotFoundError, dk.CheckpointError))
    return str(error) if mendable else None


def run(arguments: list[str] | None = None) -> int:
    """Runs a command. A mistake that the user can mend is one line, and a non-zero status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], "dense-kernels", standalone_mode=False) or 0
    except Exception as error:
        if (message := _mistake(error)) is None:
            raise
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    return 1
