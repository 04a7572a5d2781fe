"""This module finds the parts of variables that could change without any code naming them.

An object with more references than the variables account for is also held by something else: a
module, a thread, a closure or a cell's result. All other parts can be reached only by name.
"""

from __future__ import annotations

import array
import collections
import enum
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

_BATCH = 20_000
_MOST_OPAQUE = 10_000
_HEAP_TYPE = 1 << 9
_SCALARS = {str, bytes, int, float, bool, complex, range, type(None), type(...)}
_CONSTANTS = {
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    *("decimal.Decimal", "fractions.Fraction", "pathlib.PosixPath", "re.Pattern", "uuid.UUID"),
}
_CONTAINERS = {list, tuple, dict, bytearray, slice, collections.defaultdict}
_TRANSPARENT = {
    *(object, set, frozenset, memoryview, array.array, types.SimpleNamespace, weakref.ref),
    *(collections.Counter, collections.OrderedDict, collections.deque),
    *map(type, gc.get_referents(memoryview(b""))),  # what lies between a view and its buffer
}
_PANDAS_BOOKKEEPING = tuple(
    f"pandas._libs.{name}"
    for name in ("internals.BlockValuesRefs", "internals.BlockPlacement", "index.", "hashtable.")
)
_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__", "__getattr__")


class TooOpaque(Exception):
    """So many objects hide their contents that it is quicker to pickle everything."""


class _Kind(enum.Enum):
    """A type's kind says how the contents of its instances can be found."""

    CONSTANT = enum.auto()
    CONTAINER = enum.auto()  # the garbage collector sees all that it holds
    INSTANCE = enum.auto()  # likewise, and a weak reference may lead to it
    ARRAY = enum.auto()  # of numpy or Arrow, where that depends on the array
    OPAQUE = enum.auto()  # only pickling it shows whether it has changed


class _Kinds(dict[type, _Kind]):
    """This cache maps each type to its kind."""

    def __missing__(self, cls: type) -> _Kind:
        self[cls] = _kind(cls)
        return self[cls]


class Survey:
    """A survey walks all that the roots hold, and counts the references to shared objects."""

    def __init__(self, roots: list[Any]) -> None:
        self.shared: dict[int, Any] = {}
        self.opaque: dict[int, Any] = {}
        self._counts: collections.Counter[int] = collections.Counter()
        self._weakly_held: list[Any] = []
        self._kinds = _Kinds()
        self._visits = 0
        pending = [roots]
        while pending:
            level = self._first_met(pending.pop())
            self._visits += len(level)
            pending += map(self._held_by, _batches(level))
            level.clear()
            if len(self.opaque) > _MOST_OPAQUE:
                raise TooOpaque

    def exposed(self, roots: list[int]) -> list[Any]:
        """Return all that can change unnamed. `roots` has an id for each other known reference."""
        self._counts.update(roots)
        self._counts.update(map(id, self._weakly_held))
        objects = list(self.shared.values())
        outside = {
            id(each): each
            for each, count in zip(objects, _reference_counts(objects))
            if count > self._counts[id(each)] + 1  # the one in `shared`
        }
        pending = list(outside.values())
        for each in self._weakly_held:
            if any(id(r) in outside or id(r) not in self.shared for r in weakref.getweakrefs(each)):
                pending.append(each)
        found: dict[int, Any] = {}
        while pending:
            level = {id(v): v for v in pending if id(v) not in found and not _is_bookkeeping(v)}
            found.update(level)
            if len(found) > max(self._visits // 4, 1000):
                raise TooOpaque
            pending = self._held_by(list(level.values()))
        return list({**found, **self.opaque}.values())

    def _first_met(self, objects: list[Any]) -> list[Any]:
        """Count these references. An object with only one cannot be met again, so is not kept."""
        new = []
        for each, count in zip(objects, _reference_counts(objects)):
            if count > 1 or type(each) is weakref.ref:
                self._counts[id(each)] += 1
                if id(each) in self.shared:
                    continue
                self.shared[id(each)] = each
            new.append(each)
        return new

    def _held_by(self, objects: list[Any]) -> list[Any]:
        """Return the objects that these refer to, without constants, and note the opaque ones."""
        kinds = self._kinds
        held = []
        if not _CONTAINERS.issuperset(map(type, objects)):
            visible = []
            for each in objects:
                kind = kinds[type(each)]
                if kind is _Kind.ARRAY and (contents := _array_contents(each)) is not None:
                    held += contents
                elif kind in (_Kind.CONTAINER, _Kind.INSTANCE):
                    visible.append(each)
                else:
                    self.opaque[id(each)] = each
                    continue
                if weakref.getweakrefcount(each):
                    self._weakly_held.append(each)
            objects = visible
        held += gc.get_referents(*objects)
        constant = _Kind.CONSTANT
        return [each for each in held if kinds[type(each)] is not constant]


def is_dtype(value: object) -> bool:
    """Return whether this describes an array's elements. Unrelated arrays share such objects."""
    cls = type(value)
    return cls.__name__.lower().endswith("dtype") and _package(cls) in ("numpy", "pandas")


def memory_owner(value: Any) -> Any:
    """Return the array of which this is a view, or else the value itself."""
    while _name(type(value)) == "numpy.ndarray" and type(value.base) is type(value):
        value = value.base
    return value


def _reference_counts(objects: list[Any]) -> list[int]:
    """Count each object's references, less one for the list. What a call adds varies by Python."""
    (own,) = map(sys.getrefcount, [object()])
    return [count - own for count in map(sys.getrefcount, objects)]


def _batches(objects: list[Any]) -> Iterator[list[Any]]:
    rest = iter(objects)
    return iter(lambda: list(itertools.islice(rest, _BATCH)), [])


def _kind(cls: type) -> _Kind:
    if cls in _SCALARS or _name(cls) in _CONSTANTS:
        return _Kind.CONSTANT
    if cls in _CONTAINERS:
        return _Kind.CONTAINER
    if _name(cls) in ("numpy.ndarray", "pyarrow.lib.ChunkedArray"):
        return _Kind.ARRAY
    if _package(cls) == "numpy":
        bases = set(map(_name, cls.__mro__))
        is_constant = bases & {"numpy.dtype", "numpy.generic"} and "numpy.void" not in bases
        return _Kind.CONSTANT if is_constant else _Kind.OPAQUE
    return _Kind.INSTANCE if all(map(_hides_nothing, cls.__mro__)) else _Kind.OPAQUE


def _hides_nothing(cls: type) -> bool:
    """Return whether all that this class adds to a pickle is among its instances' attributes."""
    if cls in _CONTAINERS or cls in _TRANSPARENT or _name(cls) == "typing.Generic":
        return True
    if _package(cls) == "pandas":
        return True
    members = vars(cls)
    is_python = "__slots__" in members or "__dict__" in members or "__module__" in members
    is_compiled = isinstance(members.get("__new__"), types.BuiltinFunctionType)
    if not cls.__flags__ & _HEAP_TYPE or not is_python or is_compiled:
        return False
    return not any(name in members for name in _PICKLING_METHODS)


def _array_contents(value: Any) -> list[Any] | None:
    """Return the objects that an array holds, or None if its memory may be someone else's."""
    if _package(type(value)) == "pyarrow":  # numbers may lie in a numpy array, which can change
        return [] if str(value.type) in ("string", "large_string") else None
    if value.base is not None:
        return [value.base]
    if not value.flags.owndata or (value.dtype.hasobject and value.dtype.names):
        return None
    return list(value.flat) if value.dtype.kind == "O" else []


def _is_bookkeeping(value: object) -> bool:
    """Return whether this only keeps track of other objects, and cannot be pickled alone."""
    if type(value) is dict:
        value = value.get("_engine")  # the cache of a pandas index, which its views share
    return type(value) is weakref.ref or _name(type(value)).startswith(_PANDAS_BOOKKEEPING)


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]
