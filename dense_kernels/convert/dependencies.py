"""Finds everything that a traced `forward` could read, so that a change to any of it is seen.

Each line names its attributes and globals. Before it first runs, all that those names reach is
noted, from the modules and from the code's globals and closures. A line that would reach state that
cannot be watched, or would assign anything, is not run.
"""

import builtins
import contextlib
import dis
import enum
import functools
import gc
import itertools
import math
import numbers
import operator
import random
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import match_cache, patches, stock_modules
from ..dispatch.descriptions import Ineligible
from .surroundings import ABSENT, Surroundings

MODULE_STATE = frozenset(vars(nn.Module())) | {
    "forward",
    "_compiled_call_impl",
    "_is_replica",
    "_conversion",
    "_original",
    "_kind",
    match_cache.ATTRIBUTE,
}
STORES = "its forward stores something"

_TRUSTED = ("torch", "dense_kernels", "abc", "enum", "typing")  # their code is not followed
_PRIVATE = (*_TRUSTED, "dense_kernels.structure", "dense_kernels.convert.classes")  # nobody edits
_STATELESS = ("builtins", "types", "functools", "collections", "itertools")  # as classes
_IN_C = 1 << 8  # the flag of immutable classes
_MOST_VALUES = 4000  # each is compared in every call
_VALUES = (
    type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, types.CodeType,
    torch.dtype, torch.device, torch.memory_format,
)  # fmt: skip
_REFLECTIONS = ("getattr", "hasattr", "vars", "__dict__", "__getattribute__", "attrgetter")
_TYPE_TESTS = ("type", "__class__", "_get_name", "str", "repr")
_ASSIGNMENTS = ("setattr", "delattr", "__setattr__", "__delattr__")
_PURE = (
    abs, all, any, callable, divmod, format, getattr, hasattr, isinstance, issubclass, iter, len,
    max, min, next, pow, repr, round, sorted, sum, vars, *vars(math).values(),
    operator.attrgetter, operator.itemgetter, torch.is_tensor, torch._assert,
    # These answer alike wherever a block is fused, or the trace varies them.
    torch.jit.is_scripting, torch.jit.is_tracing, torch.is_grad_enabled,
)  # fmt: skip


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the collector of cycles.

    A trace makes thousands of short-lived dicts. They set off full collections, each of which walks
    every object in the process and takes longer than the trace.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@functools.cache
def _harmless() -> dict[int, object]:
    """Functions that read no state: pure ones, and operators, which the trace sees or refuses."""
    operators = itertools.chain(*torch.overrides.get_overridable_functions().values())
    # An operator that is patched at this moment is not torch's.
    return {
        id(each): each
        for each in (*operators, *_PURE)
        if not isinstance(each, types.FunctionType) or _is_trusted(each.__globals__)
    }


@functools.lru_cache(256)
def _named_by_line(code: types.CodeType) -> dict[int | None, list[dis.Instruction]]:
    lines = defaultdict(list)
    for each in dis.get_instructions(code):
        if each.positions and isinstance(each.argval, str) and "FAST" not in each.opname:
            lines[each.positions.lineno].append(each)
    return lines


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _is_trusted(namespace: Mapping[str, Any]) -> bool:
    return _package(namespace.get("__name__")) in _TRUSTED


def _public(namespace: Mapping[str, Any]) -> list[str]:
    return [name for name in namespace if not name.startswith("__")]


def _is_python(cls: type) -> bool:
    """Whether all the state of its instances is in their attributes."""
    return not any(each.__flags__ & _IN_C for each in cls.__mro__[:-1])


class Dependencies:
    """What the code that runs while this is `following` depends on.

    The attributes of `modules` that have one of the `names` are the caller's to watch.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.surroundings = Surroundings()
        self.names: set[str] = set()
        self.reflects = False  # so that any attribute may have been read
        self.tests_types = False  # of modules
        self.tests_grad = False  # whether it is enabled
        self._lines: set[tuple[types.CodeType, int]] = set()
        self._running: set[types.CodeType] = set()
        self._functions: dict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        self._seen: dict[object, object] = {}
        self._namespaces: list[tuple[Mapping[str, Any], Callable[[str], None]]] = []
        self._failure: Ineligible | None = None
        for module in modules:
            if stock_modules.is_stock(module):
                patches.patch_of(type(module))  # from now on, a change advances the generation
            else:
                self._add_class(type(module))
            self._namespaces.append((vars(module), functools.partial(self._read_own, vars(module))))

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        before = sys.gettrace()
        try:
            with without_collections():  # which run anybody's finalisers
                sys.settrace(self._on_event)
                try:
                    yield
                finally:
                    sys.settrace(before)
        finally:
            if self.surroundings.undo():
                raise Ineligible(STORES)
            if self._failure is not None:  # which the user's code may have caught
                raise self._failure

    def _on_event(self, frame: types.FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        try:
            if event == "call" and code not in self._running:
                if _is_trusted(frame.f_globals) or not self._start(code, frame.f_globals):
                    return None
            elif event == "line" and (code, frame.f_lineno) not in self._lines:
                self._lines.add((code, frame.f_lineno))
                self._read_line(code, frame.f_lineno, frame.f_globals)
        except Ineligible as failure:
            self._failure = failure
            raise
        return self._on_event

    def _start(self, code: types.CodeType, namespace: dict[str, Any]) -> bool:
        """False for Python's own code that the user's has not named: trusted code is calling it."""
        if not self._functions[code] and not any(code in each.co_consts for each in self._running):
            package = _package(namespace.get("__name__"))
            if package in sys.stdlib_module_names or package.startswith("namedtuple_"):
                return False
            raise Ineligible(f"its forward runs {code.co_qualname}, which cannot be watched")
        self._running.add(code)
        for function in list(self._functions[code]):
            self._add_function(function)
        return True

    def _read_line(self, code: types.CodeType, line: int, namespace: dict[str, Any]) -> None:
        instructions = _named_by_line(code).get(line, [])
        for each in instructions:
            action, _, place = each.opname.partition("_")
            shared = place in ("ATTR", "GLOBAL") or each.argval in code.co_freevars
            if (action in ("STORE", "DELETE") and shared) or each.argval in _ASSIGNMENTS:
                raise Ineligible(STORES)
            if action == "IMPORT" or (each.argval in MODULE_STATE and "hook" in each.argval):
                raise Ineligible(f"its forward uses {each.argval}, which cannot be watched")
        for each in instructions:
            if each.opname == "LOAD_GLOBAL":
                self._read_entry(namespace, each.argval)
                if each.argval not in namespace:
                    self._visit(getattr(builtins, each.argval, None), each.argval)
            if each.opname != "LOAD_CONST":
                self.read(each.argval)

    def read(self, name: str) -> None:
        """Notes that an attribute of this name may be read, from anything."""
        if name in self.names:
            return
        self.names.add(name)
        self.tests_types |= name in _TYPE_TESTS
        widens = name in _REFLECTIONS and not self.reflects
        self.reflects |= widens
        for namespace, read in list(self._namespaces):
            for each in _public(namespace) if widens else [name]:
                read(each)

    def _add_namespace(self, namespace: Mapping[str, Any], read: Callable[[str], None]) -> None:
        self._namespaces.append((namespace, read))
        for name in sorted(self.names | set(_public(namespace) if self.reflects else ())):
            read(name)

    def _is_new(self, key: object, kept: object) -> bool:
        if len(self._seen) > _MOST_VALUES:
            raise Ineligible("its forward reaches too much state to watch")
        new, self._seen[key] = key not in self._seen, kept
        return new

    def _read_own(self, state: dict[str, Any], name: str) -> None:
        if name in state and name not in MODULE_STATE:
            self._visit(state[name], name)

    def _read_entry(self, namespace: Any, name: str) -> None:
        if self._is_new((id(namespace), name), namespace):
            self.surroundings.entries.append(
                (namespace, name, value := namespace.get(name, ABSENT))
            )
            self._visit(value, name)

    def _read_attribute(self, owner: object, attribute: str, name: str) -> None:
        if self._is_new((id(owner), attribute), owner):
            self.surroundings.attributes.append(
                (owner, attribute, value := getattr(owner, attribute, ABSENT))
            )
            self._visit(value, name)

    def _read_member(self, cls: type, name: str) -> None:
        if name not in vars(cls) or name in MODULE_STATE or name.startswith(("__", "_abc")):
            return
        member = vars(cls)[name]
        if not hasattr(type(member), "__get__"):
            self._read_entry(vars(cls), name)  # torch 2.11 would not guard a getattr on a class
        elif isinstance(member, staticmethod):
            self._visit(member.__func__, name)
        elif _is_python(type(member)):
            self._visit(member, name)

    def _read_from_library(self, namespace: dict[str, Any], name: str) -> None:
        if name in namespace and name in self.names:
            self._read_entry(namespace, name)

    def _add_class(self, cls: type) -> None:
        for each in cls.__mro__:
            private = each.__module__ in _PRIVATE and "_original" not in vars(each)
            if private or each.__flags__ & _IN_C or not self._is_new(("class", each), each):
                continue
            if _package(each.__module__) == "torch":
                patches.patch_of(each)
                continue
            self.surroundings.add_class(each)
            for member in list(vars(each).values()):
                function = (
                    member.fget
                    if isinstance(member, property)
                    else getattr(member, "__func__", member)
                )
                if isinstance(function, types.FunctionType):
                    self._add_function(function)
            self._add_namespace(vars(each), functools.partial(self._read_member, each))

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if function not in self._functions[code]:
            self._functions[code].append(function)
        if code in self._running and self._is_new(("function", function), function):
            for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
                self._read_attribute(function, attribute, code.co_name)
            for cell, variable in zip(function.__closure__ or (), code.co_freevars, strict=True):
                self._visit(self.surroundings.add_variable(cell), variable)
            if vars(function):
                self._add_state(function)

    def _add_state(self, value: object) -> None:
        if self.reflects:
            self.surroundings.add_collection(vars(value))
        self._add_namespace(vars(value), functools.partial(self._read_entry, vars(value)))

    def _visit(self, value: Any, name: str) -> None:
        # Whatever is asked of a tensor, the trace refuses.
        if isinstance(value, (*_VALUES, Tensor)) or type(value).__module__ == "typing":
            return
        self.tests_grad |= value is torch.is_grad_enabled
        if id(value) in _harmless() or not self._is_new(id(value), value):
            return
        if isinstance(
            getattr(value, "__self__", None) if callable(value) else value, random.Random
        ):
            raise Ineligible("its forward draws random numbers")
        if isinstance(value, type):
            watchable = self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            watchable = not _is_trusted(value.__globals__)
            self._add_function(value)
        elif type(value) is types.ModuleType:
            watchable = True
            if _package(value.__name__) in ("torch", *sys.stdlib_module_names):
                self._add_namespace(
                    vars(value), functools.partial(self._read_from_library, vars(value))
                )
            else:
                self._add_state(value)
        else:
            watchable = self._visit_object(value, name)
        if not watchable:
            raise Ineligible(
                f"its forward reads {name}, a {type(value).__name__} that cannot be watched"
            )

    def _visit_class(self, cls: type) -> bool:
        self.tests_types |= issubclass(cls, nn.Module)
        if issubclass(cls, (Tensor, torch.Size, torch.dtype, torch.device)):
            return True
        packages = {_package(each.__module__) for each in cls.__mro__}
        if ("torch" in packages and not issubclass(cls, nn.Module)) or (
            cls.__flags__ & _IN_C and cls.__module__ not in _STATELESS
        ):
            return False
        self._add_class(cls)
        self._add_class(type(cls))
        return True

    def _visit_object(self, value: Any, name: str) -> bool:
        parts: Iterable[object] = ()
        if isinstance(value, nn.Module):  # it would be run itself, and not as a stand-in
            return False
        if isinstance(value, list | dict | set | tuple | frozenset) and len(value) > _MOST_VALUES:
            return False
        if isinstance(value, list | dict | set):
            parts = self.surroundings.add_collection(value)
        elif isinstance(value, tuple | frozenset):
            parts = value
        elif isinstance(value, types.MethodType):
            parts = value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
        elif not isinstance(value, types.SimpleNamespace) and not _is_python(type(value)):
            return False
        for part in parts:
            self._visit(part, name)
        if not self._visit_class(type(value)):
            return False
        for cls in type(value).__mro__:
            for slot, member in vars(cls).items():
                if "__slots__" in vars(cls) and isinstance(member, types.MemberDescriptorType):
                    self._read_attribute(value, slot, slot)
        if type(value).__dictoffset__:
            self._add_state(value)
        return True
