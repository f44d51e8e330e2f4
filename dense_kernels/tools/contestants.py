"""Our models and their peers, each set up to run a workload as fast as it can."""

import contextlib
import copy
import functools
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..convert.freezing import freeze
from ..extras import require
from . import catalog
from .catalog import Workload

OURS = "dense-kernels"


class Unsuited(Exception):
    """This contestant cannot do this workload."""


class Contestant(NamedTuple):
    step: Callable[[], Tensor]
    model: nn.Module | None = None  # None if its memory is not in PyTorch's allocator
    same_function: bool = True
    approximate: bool = False  # it is timed however far its output differs, and that is noted


@functools.cache
def _openvino_core() -> Any:
    """One for good. Each installs a signal stack, and at its end puts back the one before. If two
    end out of turn, that one is freed, and the next signal kills the process."""
    return require("openvino", "peers").Core()


class Field:
    """Builds the contestants for one workload, all from the same weights."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self.ours = work.build()

    def stock(self) -> nn.Module:
        return catalog.stock_twin(self.work.model, self.ours)

    def eager(self, model: nn.Module, last: bool) -> Contestant:
        model = self.work.place(model, last)
        return Contestant(self.work.step(model, self.work.input(last)), model)

    def fused(self, memory_efficient: bool, last: bool = False) -> Contestant:
        model = self.work.build(memory_efficient)
        model.load_state_dict(self.ours.state_dict())
        return self.eager(model, last)

    def frozen(self) -> Contestant:
        if self.work.mode != "inference":
            raise Unsuited("a frozen model does only inference")
        model = freeze(self.work.place(copy.deepcopy(self.ours)))
        return Contestant(self.work.step(model, self.work.input()))

    def checkpointed(self, last: bool) -> Contestant:
        model = self.stock()
        layers = [module for module in model.modules() if hasattr(module, "memory_efficient")]
        if not layers:
            raise Unsuited("the stock model has no memory_efficient option")
        for layer in layers:
            layer.memory_efficient = True  # type: ignore[assignment]
        return self.eager(model, last)

    def timm(self) -> Contestant:
        if self.work.model not in catalog.IMAGENET[:4] or len(self.work.size) != 2:
            raise Unsuited("timm does not have this model")
        model = require("timm", "peers").create_model(self.work.model, in_chans=self.work.channels)
        model.load_state_dict(self.ours.state_dict())
        return self.eager(model, True)

    def resnet50(self) -> Contestant:
        if self.work.channels != 3 or len(self.work.size) != 2:
            raise Unsuited("ResNet-50 takes 2D colour images")
        return self.eager(require("torchvision.models", "cli").resnet50(), True)._replace(
            same_function=False
        )

    def compiled(self, last: bool, mode: str | None = None) -> Contestant:
        model = self.work.place(self.stock(), last)
        step = self.work.step(torch.compile(model, mode=mode, dynamic=False), self.work.input(last))
        settings = require("torch._inductor.config", "peers")
        return Contestant(settings.patch(freezing=self.work.mode == "inference")(step), model)

    def graphed(self, make: Callable[["Field"], Contestant]) -> Contestant:
        if torch.device(self.work.device).type != "cuda":
            raise Unsuited("CUDA graphs need a CUDA device")
        inner = make(self)
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                inner.step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = inner.step()

        def replay(keep_alive: Contestant = inner) -> Tensor:
            graph.replay()
            return y

        return Contestant(replay)

    @functools.cached_property
    def onnx(self) -> bytes:
        if self.work.mode != "inference" or self.work.device != "cpu":
            raise Unsuited("it is compared for inference on a CPU")
        require("onnx", "peers")
        file: Any = io.BytesIO()
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            arguments = (self.work.input().float(),)
            torch.onnx.export(
                copy.deepcopy(self.stock()).eval(), arguments, file, input_names=["x"], dynamo=False
            )
        return file.getvalue()

    def onnxruntime(self) -> Contestant:
        runtime = require("onnxruntime", "peers")
        if self.work.precision != "fp32":
            raise Unsuited("its CPU convolutions are float32")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session, x = runtime.InferenceSession(self.onnx, options), self.work.input().numpy()
        return Contestant(lambda: torch.from_numpy(session.run(None, {"x": x})[0]))

    def openvino(self, throughput: bool = False, int8: bool = False) -> Contestant:
        """Under the throughput hint, each image is a request of its own."""
        onnx, runtime = self.onnx, require("openvino", "peers")
        core, x = _openvino_core(), self.work.input().float().numpy()
        names = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
        settings = {
            "INFERENCE_PRECISION_HINT": names[self.work.dtypes.compute],
            "PERFORMANCE_HINT": "THROUGHPUT" if throughput else "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        model = core.read_model(onnx)
        if int8:  # calibrated on the very input, which favours it
            with contextlib.redirect_stdout(io.StringIO()):
                nncf = require("nncf", "peers")
                model = nncf.quantize(model, nncf.Dataset([x]), subset_size=1)
        if throughput:
            model.reshape(list(x[:1].shape))
        compiled = core.compile_model(model, "CPU", settings)
        if not throughput:
            request = compiled.create_infer_request()
            return Contestant(
                lambda: torch.from_numpy(request.infer([x], share_inputs=True)[0]), approximate=int8
            )
        requests, outputs = runtime.AsyncInferQueue(compiled), [torch.empty(0)] * len(x)
        requests.set_callback(
            lambda done, at: outputs.__setitem__(at, torch.tensor(done.get_output_tensor(0).data))
        )

        def step() -> Tensor:
            for at in range(len(x)):
                requests.start_async([x[at : at + 1]], at, share_inputs=True)
            requests.wait_all()
            return torch.cat(outputs)

        return Contestant(step)


CONTESTANTS: dict[str, Callable[[Field], Contestant]] = {
    OURS: lambda field: field.fused(False),
    f"{OURS}-efficient": lambda field: field.fused(True),
    f"{OURS}-last": lambda field: field.fused(False, last=True),
    f"{OURS}-frozen": Field.frozen,
    f"{OURS}-frozen-graph": lambda field: field.graphed(Field.frozen),
    f"{OURS}-graph": lambda field: field.graphed(CONTESTANTS[f"{OURS}-last"]),
    "eager": lambda field: field.eager(field.stock(), False),
    "eager-last": lambda field: field.eager(field.stock(), True),
    "efficient": lambda field: field.checkpointed(False),
    "efficient-last": lambda field: field.checkpointed(True),
    "timm": Field.timm,
    "compile": lambda field: field.compiled(False),
    "compile-last": lambda field: field.compiled(True),
    "compile-graph": lambda field: field.compiled(True, "reduce-overhead"),
    "compile-autotune": lambda field: field.compiled(True, "max-autotune"),
    "onnxruntime": Field.onnxruntime,
    "openvino": Field.openvino,
    "openvino-throughput": lambda field: field.openvino(throughput=True),
    "openvino-int8": lambda field: field.openvino(int8=True),
    "resnet50": Field.resnet50,
}


def lineup(work: Workload, peers: str | None) -> list[str]:
    """Ours, and then the named peers. The usual ones leave out `torch.compile`, which takes minutes."""
    more = ["compile", "compile-last"]
    if work.mode == "inference":
        runtimes = ["onnxruntime", "openvino", "openvino-throughput"] * (work.device == "cpu")
        usual = [f"{OURS}-frozen", "eager", "eager-last", "timm", *runtimes, "resnet50"]
        more += ["openvino-int8"] * (work.device == "cpu")
    else:
        usual = [f"{OURS}-efficient", "eager", "eager-last", "efficient-last", "timm", "resnet50"]
    groups = {"usual": usual, "all": [*usual, *more]}
    names = [OURS]
    for name in (peers or "usual").split(","):
        names += groups.get(
            catalog.choose("peer", name.strip(), [*groups, *CONTESTANTS]), [name.strip()]
        )
    return list(dict.fromkeys(names))
