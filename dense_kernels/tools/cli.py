"""The command line: options in, tables and files out."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import psutil
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

import dense_kernels as dk

from ..kernels import verdicts
from . import bench, catalog, check, contestants, data, memory, plots, results, tables, train, tune
from .catalog import Workload
from .precision import AUTOCAST, PRECISIONS

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    help="Fused, memory-lean DenseNets.",
)

_MODELS = "densenet121 (or 161, 169, 201, 264), {basic,b,c,bc}-DEPTH-GROWTH such as bc-100-12"
Model = Annotated[str, typer.Option(help=f"{_MODELS}, or package.module:factory.")]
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
def _within_free_memory(device: str) -> Iterator[None]:
    """Makes an allocation beyond free memory fail, where Linux would grant it and kill us later."""
    if sys.platform != "linux" or device != "cpu":
        yield
        return
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_DATA)
    wanted = process.memory_info().data + psutil.virtual_memory().available
    process.rlimit(
        psutil.RLIMIT_DATA, (wanted if limits[0] < 0 else min(wanted, limits[0]), limits[1])
    )
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, limits)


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
    _prepare(out)
    with _announcing() as announce, _within_free_memory(work.device):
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
    _prepare(out)
    with _announcing() as announce, _within_free_memory(work.device):
        result = memory.run(work, memory_efficient, budget_bytes, depth, announce)
    Console().print(*tables.memory_tables(result))
    if out is not None:
        results.save(result, out / "memory.json")
        plots.memory_plot(result, out / "memory.png")


@app.command("check")
def check_command(
    model: Annotated[str | None, typer.Option(help=f"Also check this model: {_MODELS}.")] = None,
    out: Out = None,
) -> None:
    """What was built, and whether it is accurate on this machine."""
    _prepare(out)
    with (
        warnings.catch_warnings(action="ignore", category=dk.BackendWarning),
        _announcing() as announce,
    ):
        installation = check.installation()
        outcomes = list(check.outcomes(model, announce))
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
    with work.dtypes.autocast(work.device):
        print(dk.explain(work.place(work.build()), work.input()))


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
    rate: Annotated[float, typer.Option("--rate", "--lr", help="The first learning rate.")] = 0.1,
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
    recipe = train.Recipe(model, epochs, batch, rate, precision, seed, stock)
    checkpoint = None if out is None else out / "checkpoint.pt"
    if resume and checkpoint is None:
        raise ValueError("--resume needs --out, the folder that holds checkpoint.pt")
    if not resume and checkpoint is not None and checkpoint.exists():
        raise ValueError(
            f"{checkpoint} exists; pass --resume to continue it, or choose another --out"
        )
    with train.joined_processes(catalog.find_device(device)) as place:
        images = data.load(folder, catalog.parse_size(size, 2, model))
        _train(train.Trainer(recipe, images, place, memory_efficient), checkpoint, resume)


def _train(trainer: train.Trainer, checkpoint: Path | None, resume: bool) -> None:
    recipe, images = trainer.recipe, trainer.data
    if checkpoint is not None:
        if resume:
            trainer.resume(checkpoint)
        _prepare(checkpoint.parent)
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
                trainer.save(checkpoint)
            console.print(f"{label}: mean loss {sum(trainer.losses[-1]) / trainer.steps:.4f}")
    accuracy = trainer.accuracy()
    if checkpoint is not None and trainer.rank == 0:
        found = {
            "kind": "train",
            "environment": results.environment(str(trainer.device)),
            "recipe": dataclasses.asdict(recipe),
            "data": images.name,
            "accuracy": accuracy,
            "losses": trainer.losses,
        }
        results.save(found, checkpoint.with_name("train.json"))
    console.print(f"test accuracy: {accuracy:.1%}")


def run(arguments: list[str] | None = None) -> int:
    """Runs a command. A mistake that the user can mend is one line, and a non-zero status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], "dense-kernels", standalone_mode=False) or 0
    except Exception as error:
        if hasattr(error, "format_message"):  # Typer's
            message = error.format_message()
        elif bench.is_out_of_memory(error):
            message = "out of memory; try a smaller --batch or --size"
        elif isinstance(error, (ValueError, OSError, ModuleNotFoundError, dk.CheckpointError)):
            message = str(error)
        else:
            raise
    print(f"error: {' '.join(message.split())}", file=sys.stderr)
    return 1
