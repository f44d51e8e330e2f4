"""Establishes what a module's `forward` computes, by running a stand-in of it on a symbol.

The symbol has no values and no shape, so code that depends on either is refused. The real module
is never called or changed.
"""

import copy
import random
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .. import leaves, memo
from ..structure import Ineligible

Path = tuple[str, ...]
Result = TypeVar("Result")

# How libraries ask for checkpointing, which changes no result.
CHECKPOINT_FLAGS = ("memory_efficient", "grad_checkpointing", "efficient")


class Call(NamedTuple):
    """A call of a descendant."""

    path: Path


class Function(NamedTuple):
    """A functional call, as the stock module that does the same."""

    cls: type[nn.Module]
    arguments: tuple[Any, ...]


class Drop(NamedTuple):
    """A call of `functional.dropout` in the `forward` of the module at `owner`."""

    owner: Path
    rate: float
    in_eval: bool = False


class Node(NamedTuple):
    """Value `n + 1` comes from node `n`, and value 0 is the input."""

    operation: Call | Function | Drop | None  # None concatenates channels
    inputs: tuple[int, ...]


class _Symbol(Tensor):
    value: int


def _relu(inplace: bool = False) -> Function:
    return Function(nn.ReLU, (inplace,))


def _average(cls: type[nn.Module]) -> Callable[..., Function]:
    def call(kernel_size: Any, stride: Any = None, padding: Any = 0) -> Function:
        return Function(cls, (kernel_size, stride or kernel_size, padding))

    return call


def _maximum(cls: type[nn.Module]) -> Callable[..., Function]:
    def call(
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Function:
        return Function(
            cls, (kernel_size, stride or kernel_size, padding, dilation, return_indices, ceil_mode)
        )

    return call


def _adaptive(cls: type[nn.Module]) -> Callable[..., Function]:
    return lambda output_size: Function(cls, (output_size,))


def _flatten(start_dim: int = 0, end_dim: int = -1) -> Function:
    return Function(nn.Flatten, (start_dim, end_dim))


_FUNCTIONS: dict[Any, Callable[..., Function]] = {
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), _relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), lambda: _relu(True)),
    **dict.fromkeys((torch.flatten, Tensor.flatten), _flatten),
    **{
        getattr(functional, f"{name}{axes}d"): make(cls)
        for name, make, classes in (
            ("avg_pool", _average, leaves.AVERAGE_POOLS),
            ("max_pool", _maximum, leaves.MAX_POOLS),
            ("adaptive_avg_pool", _adaptive, leaves.GLOBAL_POOLS),
        )
        for axes, cls in enumerate(classes, 1)
    },
}


def is_leaf(module: nn.Module) -> bool:
    stock = type(module).__module__.startswith("torch.nn.") and not module._modules
    return stock or bool(module._parameters or module._buffers or leaves.norm_kind(module))


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The plain attributes on which a `forward` may branch."""
    return {
        name: copy.copy(value)
        for name, value in module.__dict__.items()
        if _is_plain(value)
        and name != "training"
        and name not in CHECKPOINT_FLAGS
        and name not in _MODULE_STATE
    }


_MODULE_STATE = frozenset(nn.Module().__dict__) | {"_recipe", memo.ATTRIBUTE}


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or isinstance(value, (bool, int, float, str))


class _Recorder(TorchFunctionMode):
    def __init__(self, deep: bool, training: bool) -> None:
        super().__init__()
        self.deep, self.training = deep, training
        self.nodes: list[Node] = []
        self.symbols: list[weakref.ref[_Symbol]] = []
        self.active: list[Path] = []
        self.containers: list[tuple[nn.Module, dict[str, Any]]] = []

    def symbol(self) -> _Symbol:
        with torch._C.DisableTorchFunction():
            symbol = torch.empty(0, device="meta").as_subclass(_Symbol)
        symbol.value = len(self.nodes)
        self.symbols.append(weakref.ref(symbol))
        return symbol

    def record(self, operation: Call | Function | Drop | None, *inputs: object) -> _Symbol:
        if not inputs or not all(isinstance(value, _Symbol) for value in inputs):
            raise Ineligible("its forward passes on something other than features")
        self.nodes.append(Node(operation, tuple(value.value for value in inputs)))  # type: ignore[attr-defined]
        return self.symbol()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.cat, torch.concat, torch.concatenate):
            if [*args[1:], *kwargs.values()] != [1]:
                raise Ineligible("its forward concatenates along another axis than the channels")
            return args[0][0] if len(args[0]) == 1 else self.record(None, *args[0])
        if func is functional.dropout:
            return (
                self.record(Drop(self.active[-1], kwargs["p"]), *args)
                if kwargs["training"]
                else args[0]
            )
        if func in _FUNCTIONS:
            return self.record(_FUNCTIONS[func](*args[1:], **kwargs), args[0])
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", func)
        raise Ineligible(f"its forward uses {name}")

    def stand_in(self, module: nn.Module, path: Path) -> nn.Module:
        """A copy without hooks, whose leaves only note that they were called."""
        double = object.__new__(type(module))
        state = double.__dict__
        state.update(
            {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in module.__dict__.items()}
        )
        state.update(
            {k: type(v)() for k, v in state.items() if k in _MODULE_STATE and k.endswith("hooks")}
        )
        state.update(
            dict.fromkeys(state.keys() & set(CHECKPOINT_FLAGS), False), training=self.training
        )
        state.pop("_compiled_call_impl", None)
        if path and (not self.deep or is_leaf(module)):
            state["forward"] = lambda x: self.record(Call(path), x)
            return double
        if "forward" in state:
            raise Ineligible("its forward was replaced on the instance")
        state["_modules"] = {
            name: child if child is None else self.stand_in(child, (*path, name))
            for name, child in module._modules.items()
        }

        def forward(*args: Any, **kwargs: Any) -> Any:
            self.active.append(path)
            result = type(module).forward(double, *args, **kwargs)
            self.active.pop()
            return result

        state["forward"] = forward
        self.containers.append((double, settings_of(double)))
        return double


def _run(module: nn.Module, deep: bool, training: bool, grad: bool) -> list[Node]:
    recorder = _Recorder(deep, training)
    double, random_state = recorder.stand_in(module, ()), random.getstate()
    try:
        with torch.set_grad_enabled(grad), recorder:
            output = double.forward(recorder.symbol())
    except Ineligible:
        raise
    except Exception as error:  # the user's code met a symbol where it expected values
        raise Ineligible(
            f"its forward cannot be followed ({type(error).__name__}: {error})"
        ) from None
    finally:
        drew = random.getstate() != random_state
        random.setstate(random_state)
    if not isinstance(output, _Symbol) or output.value != len(recorder.nodes):
        raise Ineligible("its forward returns something other than its last result")
    del output
    if drew:
        raise Ineligible("its forward draws random numbers")
    changed = any(settings_of(container) != before for container, before in recorder.containers)
    if changed or any(symbol() is not None for symbol in recorder.symbols):
        raise Ineligible("its forward stores something")
    return recorder.nodes


def _less_dropout(nodes: list[Node]) -> tuple[list[Node], dict[int, tuple[int, Drop]]]:
    """The graph without its dropouts; and, by the value that each follows, its node and itself."""
    kept: list[Node] = []
    drops, renamed = {}, [0]
    for index, (operation, inputs) in enumerate(nodes):
        if isinstance(operation, Drop):
            drops[renamed[inputs[0]]] = (index, operation)
            renamed.append(renamed[inputs[0]])
        else:
            kept.append(Node(operation, tuple(renamed[value] for value in inputs)))
            renamed.append(len(kept))
    return kept, drops


def trace(module: nn.Module, deep: bool, read: Callable[[list[Node]], Result]) -> Result:
    """`read` of `module`'s graph in training, down to its children or, if `deep`, its leaves.

    Raises `Ineligible` unless it is the same in every mode, but for dropout.
    """
    training = _run(module, deep, True, True)
    read(training)  # most modules are refused here, which spares the other three runs
    evaluating = _run(module, deep, False, True)
    if [training, evaluating] != [_run(module, deep, flag, False) for flag in (True, False)]:
        raise Ineligible("its forward depends on whether gradients are enabled")
    (graph, drops), (eval_graph, eval_drops) = _less_dropout(training), _less_dropout(evaluating)
    if graph != eval_graph or any(
        at not in drops or drops[at][1] != drop for at, (_, drop) in eval_drops.items()
    ):
        raise Ineligible("its forward differs between training and evaluation")
    if len(graph) + len(drops) != len(training):
        raise Ineligible("its forward applies dropout twice to one value")
    for at in eval_drops:
        index, drop = drops[at]
        training[index] = training[index]._replace(operation=drop._replace(in_eval=True))
    return read(training)
