"""Everything that needs a card, offline, in stages of under ten minutes, the most telling first.

    python benchmarks/gpu_suite.py --out DIR [STAGE ...]

It needs torch, Triton, torchvision, pytest and nvcc. Each stage runs in a process of its own and
saves under DIR as it goes. The first builds the libraries, checks accuracy and times eager.
`--rehearse` runs the same code on a CPU at toy sizes, on the tests' device.
"""

import argparse
import contextlib
import dataclasses
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import dense_kernels as dk  # noqa: E402
from benchmarks import launches  # noqa: E402
from dense_kernels.kernels import devices, native  # noqa: E402
from dense_kernels.tools import bench, catalog, check, results  # noqa: E402
from dense_kernels.tools.catalog import Workload  # noqa: E402
from dense_kernels.tools.contestants import OURS  # noqa: E402

STAGE_SECONDS = 580
TRAINING = Workload("densenet121", 256, (224, 224), precision="bf16", device="cuda:0")
# Each row: the work, our contestant, and the least speed-up over eager and over torch.compile.
TARGETS = {
    "train-256": (TRAINING, f"{OURS}-last", 3, 2),
    "train-32": (dataclasses.replace(TRAINING, batch=32), f"{OURS}-last", 1.5, None),
    "infer-256": (dataclasses.replace(TRAINING, mode="inference"), f"{OURS}-frozen", None, 2),
    "infer-1": (
        dataclasses.replace(TRAINING, mode="inference", batch=1),
        f"{OURS}-frozen-graph",
        None,
        1.5,
    ),
    "cifar-64": (
        dataclasses.replace(TRAINING, model="bc-100-12", batch=64, size=(32, 32)),
        f"{OURS}-graph",
        None,
        2,
    ),
}
COMPILERS = ("compile-graph", "compile-last", "compile-autotune")


@dataclasses.dataclass
class Suite:
    out: Path
    rehearse: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.rehearse else torch.device("cuda", 0)

    def command(self, *arguments: str) -> list[str]:
        return [
            sys.executable,
            __file__,
            "--out",
            str(self.out),
            *["--rehearse"] * self.rehearse,
            *arguments,
        ]

    def sized(self, work: Workload) -> Workload:
        return (
            dataclasses.replace(work, model="bc-10-4", batch=2, size=(8, 8), device="cpu")
            if self.rehearse
            else work
        )

    def race(self, label: str, work: Workload, ours: str, peer: str, target: float | None) -> None:
        if self.rehearse:  # a CPU has no graphs, and compiles for minutes
            ours, peer = f"{OURS}-last", "eager-last"
        result = bench.run(self.sized(work), [OURS, ours, peer], 1 if self.rehearse else 5)
        results.save(result, self.out / f"{label}.json")
        _, own, other = result["rows"]
        if not (own["median_ms"] and other["median_ms"]):
            raise RuntimeError(f"{label}: {own['note']} {other['note']}")
        line = (
            f"{label}: {own['median_ms']:.2f} ms, {peer} {other['median_ms']:.2f} ms: "
            f"{other['median_ms'] / own['median_ms']:.2f}x"
            + (f" (target {target}x)" if target else "")
        )
        self.note(line)

    def note(self, line: str) -> None:
        print(line, flush=True)
        with (self.out / "summary.txt").open("a") as summary:
            print(line, file=summary)

    def first(self) -> None:
        self.note(f"{results.environment(str(self.device))}\n{check.installation()}")
        if (
            not self.rehearse
            and (verdict := dk.backend_for(self.device, torch.bfloat16))[0] != "triton"
        ):
            raise RuntimeError(verdict[1])
        outcomes = list(check.outcomes(None, lambda _: None, [self.device], ["bf16"]))
        self.note("\n".join(map(str, outcomes)))
        for label, (work, ours, target, _) in TARGETS.items():
            self.race(f"{label}-eager", work, ours, "eager-last", target)
        if not all(outcome.passed for outcome in outcomes):
            raise RuntimeError("an accuracy check failed")

    def tests(self, *files: str) -> None:
        if files and importlib.util.find_spec("hypothesis") is None:
            self.note(f"{', '.join(files)}: not run, because hypothesis is not installed")
            return
        selection = [*files, "-m", "compiled"] if files else ["tests/kernels/test_gpu.py"]
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *["--collect-only"] * self.rehearse, *selection],
            cwd=ROOT,
            check=True,
        )

    def small_cases(self) -> None:
        """What compute-sanitizer watches: the small kernels, and every binary of the targets' models."""
        if fault := devices.describe(self.device).fault(torch.bfloat16):
            raise RuntimeError(fault)
        with dk.use_backend("triton"):  # so a binary that fails is an error
            for work in map(self.sized, [work for work, *_ in TARGETS.values()]):
                model, training = work.place(work.build()), work.mode == "train"
                launches.record(model, work.shape, work.dtypes, training, vet=True)
            work = self.sized(
                dataclasses.replace(TRAINING, model="bc-10-12", batch=3, size=(9, 11))
            )
            work.step(work.place(work.build()), work.input())()

    def sanitizer(self, tool: str) -> None:
        program = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        watcher = [] if self.rehearse else [program, f"--tool={tool}", "--error-exitcode=1"]
        # Without the cache, each tensor is an allocation whose end the sanitizer knows.
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        subprocess.run(
            [*watcher, *self.command("--inside", "small-cases")], env=environment, check=True
        )

    def roofline(self) -> None:
        from benchmarks import roofline

        sizes: Any = (1, [(4, 16, 16)], 1) if self.rehearse else (256,)
        results.save(roofline.measure(self.device, "bf16", *sizes), self.out / "roofline.json")

    def first_steps(self) -> None:
        model = self.sized(TRAINING).place(self.sized(TRAINING).build())
        for label, target, batch, side in (
            ("first step", 30, 256, 224),
            ("new batch", 5, 24, 224),
            ("new size", 5, 24, 321),
        ):
            work = self.sized(dataclasses.replace(TRAINING, batch=batch, size=(side, side)))
            self.note(
                f"{label}: {bench.timed(work.step(model, work.input(True)), self.device):.1f} s (target {target} s)"
            )

    def cold_start(self) -> None:
        with tempfile.TemporaryDirectory() as cache:
            subprocess.run(
                self.command("--inside", "first-steps"),
                env=os.environ | {"TRITON_CACHE_DIR": cache},
                check=True,
            )

    def never_slower(self, models: tuple[str, ...], precisions: tuple[str, ...]) -> None:
        for model in models[: 1 if self.rehearse else None]:
            for precision in precisions:
                for mode in ("train", "inference"):
                    work = Workload(
                        model, 64, catalog.parse_size(None, 2, model), 3, precision, "cuda:0", mode
                    )
                    self.race(f"{model}-{precision}-{mode}", work, f"{OURS}-last", "eager-last", 1)

    def stages(self) -> dict[str, Any]:
        stages: dict[str, Any] = {
            "first": self.first,
            "tests": self.tests,
            "roofline": self.roofline,
        }
        stages |= {
            tool: functools.partial(self.sanitizer, tool) for tool in ("memcheck", "racecheck")
        }
        stages["cold-start"] = self.cold_start
        stages["precisions"] = functools.partial(
            self.never_slower, ("densenet121",), ("fp32", "fp16")
        )
        stages["family"] = functools.partial(
            self.never_slower, (*catalog.IMAGENET[1:], "basic-40-12", "bc-190-40"), ("bf16",)
        )
        for peer in COMPILERS[: 1 if self.rehearse else None]:
            for label, (work, ours, _, target) in TARGETS.items():
                if target:
                    stages[f"{label}-{peer}"] = functools.partial(
                        self.race, f"{label}-{peer}", work, ours, peer, target
                    )
        for name, file in (
            ("kernel-tests", "kernels/test_backends"),
            ("compiled-tests", "kernels/test_compiled"),
            ("module-tests", "test_modules"),
        ):
            stages[name] = functools.partial(self.tests, f"tests/{file}.py")
        return stages


def _rehearsal() -> Any:
    return importlib.import_module("tests.device").emulated()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "stages", nargs="*", help=f"default: {' '.join(Suite(ROOT, False).stages())}"
    )
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "gpu-results")))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--inside", action="store_true", help="run the stages in this process")
    options = parser.parse_args()
    suite = Suite(options.out.resolve(), options.rehearse)
    stages = suite.stages() | {"small-cases": suite.small_cases, "first-steps": suite.first_steps}
    if unknown := set(options.stages) - set(stages):
        parser.error(f"unknown stages: {', '.join(unknown)}")
    if not suite.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --rehearse runs on a CPU")
    if not options.inside and any(native.library(name).fault for name in ("cpu", "cuda")):
        subprocess.run(
            [sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=ROOT, check=True
        )
    suite.out.mkdir(parents=True, exist_ok=True)
    failed = 0
    for name in options.stages or suite.stages():
        if options.inside:
            with _rehearsal() if suite.rehearse else contextlib.nullcontext():
                stages[name]()
            continue
        with (suite.out / f"{name}.log").open("w") as log:
            limited = ["timeout", str(STAGE_SECONDS), *suite.command("--inside", name)]
            status = subprocess.run(limited, stdout=log, stderr=subprocess.STDOUT).returncode
        print(Path(log.name).read_text()[-3000:])
        suite.note(
            f"== {name}: {'ran out of time' if status == 124 else 'FAILED' if status else 'ok'}"
        )
        failed += bool(status)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
