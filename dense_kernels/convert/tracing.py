"""Establishes what a module's `forward` computes, by running a stand-in of it on a symbol.

The symbol has no values and no shape, so code that depends on either is refused. The real module
is never called or changed.
"""

import operator
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..dispatch import stock_modules
from ..dispatch.descriptions import Described, Ineligible
from ..torch_internals import without_function_modes
from .dependencies import MODULE_STATE, STORES, Dependencies, without_collections
from .surroundings import all_same

Path = tuple[str, ...]
Modes = tuple[bool, ...]  # `training`, for each of the modules
Result = TypeVar("Result")

# How libraries ask for checkpointing, which changes no result.
_CHECKPOINT_FLAGS = ("memory_efficient", "grad_checkpointing", "efficient")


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


class Arithmetic(NamedTuple):
    """ "mul" is by a number; "add" is of two values, of which the second may be scaled."""

    name: str
    factor: float
    in_place: bool


Operation = Call | Function | Drop | Arithmetic | None  # None concatenates channels


class Node(NamedTuple):
    """Value `n + 1` comes from node `n`, and value 0 is the input."""

    operation: Operation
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
    functional.leaky_relu: lambda negative_slope=0.01, inplace=False: Function(
        nn.LeakyReLU, (negative_slope, inplace)
    ),
    functional.elu: lambda alpha=1.0, inplace=False: Function(nn.ELU, (alpha, inplace)),
    functional.silu: lambda inplace=False: Function(nn.SiLU, (inplace,)),
    functional.mish: lambda inplace=False: Function(nn.Mish, (inplace,)),
    functional.selu: lambda inplace=False: Function(nn.SELU, (inplace,)),
    functional.relu6: lambda inplace=False: Function(nn.ReLU6, (inplace,)),
    functional.hardswish: lambda inplace=False: Function(nn.Hardswish, (inplace,)),
    **dict.fromkeys((torch.tanh, Tensor.tanh), lambda: Function(nn.Tanh, ())),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), lambda: Function(nn.Sigmoid, ())),
    functional.gelu: lambda approximate="none": Function(nn.GELU, (approximate,)),
    **dict.fromkeys((torch.flatten, Tensor.flatten), _flatten),
    **{
        getattr(functional, f"{name}{axes}d"): make(cls)
        for name, make, classes in (
            ("avg_pool", _average, stock_modules.AVERAGE_POOLS),
            ("max_pool", _maximum, stock_modules.MAX_POOLS),
            ("adaptive_avg_pool", _adaptive, stock_modules.GLOBAL_POOLS),
        )
        for axes, cls in enumerate(classes, 1)
    },
}
_ARITHMETIC = {
    getattr(owner, spelling.format(name)): (name, in_place)
    for name in ("add", "mul")
    for owner, spelling, in_place in (
        (torch, "{}", False), (Tensor, "{}", False), (Tensor, "__{}__", False),
        (Tensor, "__r{}__", False), (Tensor, "{}_", True), (Tensor, "__i{}__", True),
    )
}  # fmt: skip


def is_leaf(module: nn.Module) -> bool:
    stock = type(module).__module__.startswith("torch.nn.") and not module._modules
    return stock or bool(
        module._parameters
        or module._buffers
        or stock_modules.norm_kind(module)
        or stock_modules.is_activation(module)
    )


def checkpoint_flags(module: nn.Module) -> tuple[str, ...]:
    """In a class that knows nothing of checkpointing, these names mean something else."""
    if not (flags := tuple(flag for flag in _CHECKPOINT_FLAGS if flag in vars(module))):
        return ()
    classes = getattr(type(module), "_original", type(module)).__mro__
    members = [
        member for each in classes if each is not nn.Module for member in vars(each).values()
    ]
    names = [
        name
        for each in members
        if isinstance(each, types.FunctionType)
        for name in each.__code__.co_names
    ]
    return flags if any("checkpoint" in name for name in names) else ()


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The `forward` of its class, or of the class that it had before it was converted."""
    return getattr(type(module), "_original", type(module)).forward


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.symbols: list[weakref.ref[_Symbol]] = []
        self.active: list[Path] = []
        with without_function_modes():
            self._blank = torch.empty(0, device="meta")

    def symbol(self) -> _Symbol:
        with without_function_modes():
            symbol = _Symbol(self._blank)  # not as_subclass, which fastai replaces
        symbol.value = len(self.nodes)
        self.symbols.append(weakref.ref(symbol))
        return symbol

    def record(self, operation: Operation, *inputs: object) -> _Symbol:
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
        if func in _ARITHMETIC and len(args) == 2:
            name, in_place = _ARITHMETIC[func]
            symbols = [arg for arg in args if isinstance(arg, _Symbol)]
            factors = [
                *[arg for arg in args if not isinstance(arg, _Symbol)],
                *kwargs.values(),
            ] or [1]
            fits = len(symbols) == 1 + (name == "add") and {*kwargs} <= {"alpha"}
            if fits and type(factors[0]) in (int, float):
                return self.record(Arithmetic(name, float(factors[0]), in_place), *symbols)
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", func)
        raise Ineligible(f"its forward uses {name}")

    def stand_in(self, module: nn.Module, path: Path, followed: bool) -> nn.Module:
        """A copy that runs no hooks. Unless it is followed, it only notes that it was called."""
        double = object.__new__(type(module))
        state = vars(double)
        state.update(vars(module))
        for name in MODULE_STATE:
            if isinstance(store := state.get(name), (dict, set)):
                state[name] = store.copy()

        def forward(*args: Any, **kwargs: Any) -> Any:
            self.active.append(path)
            result = own_forward(module)(double, *args, **kwargs)
            self.active.pop()
            return result

        if followed:
            state.update(dict.fromkeys(checkpoint_flags(module), False))
        state["forward"] = state["_compiled_call_impl"] = (
            forward if followed else lambda x: self.record(Call(path), x)
        )
        return double


def _contents(module: nn.Module) -> list[object]:
    stores = (
        vars(module),
        module._modules,
        module._parameters,
        module._buffers,
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
    )
    return [value for store in stores for value in store.values()]


def _unchanged(after: list[object], before: list[object]) -> bool:
    identical = len(after) == len(before) and all(map(operator.is_, after, before))
    return identical or all_same(after, before)


class Tracer:
    """Follows `root` down to its children or, if `deep`, to its leaves."""

    def __init__(self, root: nn.Module, deep: bool) -> None:
        self.root, self._deep = root, deep
        self.modules: dict[Path, nn.Module] = {(): root}
        self._add_children(())
        self.dependencies = Dependencies(self.modules.values())
        self._now = tuple(module.training for module in self.modules.values())
        self.modes = [self._now]  # in which the outcome is known to hold

    def is_followed(self, path: Path) -> bool:
        return not path or (self._deep and not is_leaf(self.modules[path]))

    def _add_children(self, path: Path) -> None:
        for name, child in self.modules[path]._modules.items():
            if child is not None:
                self.modules[*path, name] = child
                if self.is_followed((*path, name)):
                    self._add_children((*path, name))

    def followed(self) -> Iterator[tuple[Path, nn.Module]]:
        return (each for each in self.modules.items() if self.is_followed(each[0]))

    @without_collections()
    def _run(self, modes: Modes, grad: bool) -> list[Node]:
        recorder, doubles = _Recorder(), {}
        for (path, module), training in zip(self.modules.items(), modes, strict=True):
            doubles[path] = double = recorder.stand_in(module, path, self.is_followed(path))
            vars(double)["training"] = training
            if path:
                doubles[path[:-1]]._modules[path[-1]] = double
        before = [_contents(double) for double in doubles.values()]
        try:
            with torch.set_grad_enabled(grad), recorder, self.dependencies.following():
                output = doubles[()].forward(recorder.symbol())
        except Ineligible:
            raise
        except Exception as error:  # the user's code met a symbol where it expected values
            raise Ineligible(
                f"its forward cannot be followed ({type(error).__name__}: {error})"
            ) from None
        finally:
            after = [_contents(double) for double in doubles.values()]
            for double in doubles.values():  # it is in a cycle, and holds the real weights
                vars(double).clear()
        if not isinstance(output, _Symbol) or output.value != len(recorder.nodes):
            raise Ineligible("its forward returns something other than its last result")
        del output
        if not all(map(_unchanged, after, before)) or any(
            symbol() is not None for symbol in recorder.symbols
        ):
            raise Ineligible(STORES)
        return recorder.nodes

    def trace(self, read: Callable[[list[Node]], Result]) -> Result:
        """`read` of the graph in training.

        Raises `Ineligible` unless it is the same in every mode, but for dropout.
        """
        for _, module in self.followed():
            if isinstance(module, Described) and not hasattr(module, "_original"):
                for name in vars(module):  # this package's own lines are not followed
                    self.dependencies.read(name)
        uniform = [(flag,) * len(self.modules) for flag in (True, False)]
        training = self._run(uniform[0], True)
        read(training)  # most modules are refused here, which spares the other runs
        evaluating = self._run(uniform[1], True)
        if self.dependencies.tests_grad and [training, evaluating] != [
            self._run(modes, False) for modes in uniform
        ]:
            raise Ineligible("its forward depends on whether gradients are enabled")
        (graph, drops), (eval_graph, eval_drops) = (
            _less_dropout(training),
            _less_dropout(evaluating),
        )
        if graph != eval_graph or any(
            at not in drops or drops[at][1] != drop for at, (_, drop) in eval_drops.items()
        ):
            raise Ineligible("its forward differs between training and evaluation")
        if len(graph) + len(drops) != len(training):
            raise Ineligible("its forward applies dropout twice to one value")

        def agrees(modes: Modes) -> bool:
            """Whether each dropout follows the mode of the module that calls it."""
            trains = dict(zip(self.modules, modes, strict=True))
            expected = {
                at: drop
                for at, (_, drop) in drops.items()
                if at in eval_drops or trains[drop.owner]
            }
            nodes = self._run(modes, True)
            found, found_drops = _less_dropout(nodes)
            return (found, {at: drop for at, (_, drop) in found_drops.items()}, len(nodes)) == (
                graph,
                expected,
                len(graph) + len(expected),
            )

        if "training" in self.dependencies.names or self.dependencies.reflects:
            frozen = tuple(
                stock_modules.norm_kind(module) is None for module in self.modules.values()
            )
            modes = [*uniform, *filter(agrees, {self._now, frozen} - {*uniform})]
            if self._now not in modes:
                raise Ineligible("its forward depends on which of its modules are training")
            self.modes = modes
        for at in eval_drops:
            index, drop = drops[at]
            training[index] = training[index]._replace(operation=drop._replace(in_eval=True))
        return read(training)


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
