"""Variables as chunks, and back.

Each is pickled alone, so that one that fails or changes leaves the others be. Those that turn
out to share an object are then pickled as a group, which keeps `a is b` true.
"""

from __future__ import annotations

import pickle
import types
from typing import Any

from prime_kernels.inside.chunks import Chunk, Folder, TooLarge, Writer
from prime_kernels.inside.pickling import SnapshotPickler, is_ours

Group = dict[str, list[Chunk]]  # in the order in which they must be loaded

_SAVES_BETWEEN_TRIES = 10
_IMMUTABLE = {str, bytes, tuple, frozenset, types.CodeType}
_BY_NAME = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class Saver:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._texts: dict[str, tuple[object, Group]] = {}  # cannot change, so are hashed once
        self._too_large: dict[str, tuple[object, str]] = {}
        self._saves = 0
        self.sizes: dict[str, int] = {}  # of the variables, as they were last pickled

    def save(self, variables: dict[str, Any]) -> tuple[list[Group], dict[str, str]]:
        """The groups, and for each variable that cannot be saved, why."""
        texts, self._texts = self._texts, {}
        self._saves += 1
        groups: list[Group] = []
        unsaved: dict[str, str] = {}
        alone: dict[str, tuple[int, list[Chunk]]] = {}
        sharing = _Sharing()
        for name, value in variables.items():
            if name in texts and texts[name][0] is value:
                self._texts[name] = texts[name]
                groups.append(texts[name][1])
                continue
            try:
                alone[name] = self._try_alone(name, value, sharing)
            except BaseException as error:  # noqa: BLE001 - a value's own code runs here
                unsaved[name] = str(error)[:100] or type(error).__name__
        self.sizes = {name: self.sizes[name] for name in self._texts}
        self.sizes.update({name: size for name, (size, _) in alone.items()})
        for names in sharing.groups():
            # The largest first, where its bytes do not depend on the others.
            names.sort(key=lambda name: -alone[name][0])
            try:
                group = {names[0]: alone[names[0]][1]}
                if len(names) > 1 or not self._folder.has(group[names[0]]):
                    group = self._write({name: variables[name] for name in names})
            except BaseException as error:  # noqa: BLE001
                unsaved.update(dict.fromkeys(names, str(error)[:100]))
                continue
            groups.append(group)
            if type(variables[names[0]]) in (str, bytes):
                self._texts[names[0]] = variables[names[0]], group
        return sorted(groups, key=list), unsaved

    def _try_alone(self, name: str, value: Any, sharing: _Sharing) -> tuple[int, list[Chunk]]:
        known, why = self._too_large.get(name, (None, ""))
        # Finding that out takes seconds, so the verdict stands for a while.
        length = len(value) if type(value) in (list, dict, set, bytearray) else None
        mark = id(value), length, self._saves // _SAVES_BETWEEN_TRIES
        if known == mark:
            raise TooLarge(why)
        writer = Writer(None)
        pickler = SnapshotPickler(writer)
        try:
            pickler.dump(value)
        except TooLarge as error:
            self._too_large[name] = mark, str(error)
            raise
        sharing.add(name, [entry[1] for entry in pickler.memo.copy().values()])
        return writer.size, writer.take()

    def _write(self, variables: dict[str, Any]) -> Group:
        writer, group = Writer(self._folder), {}
        pickler = SnapshotPickler(writer)
        for name, value in variables.items():
            pickler.dump(value)
            group[name] = writer.take()
        return group


def load(folder: Folder, groups: list[Group]) -> tuple[dict[str, Any], dict[str, str]]:
    """The variables, and for each one that cannot be loaded, why."""
    variables: dict[str, Any] = {}
    lost: dict[str, str] = {}
    for group in groups:
        stream = folder.stream([chunk for chunks in group.values() for chunk in chunks])
        unpickler = pickle.Unpickler(stream)
        try:
            for name in group:
                variables[name] = unpickler.load()
        except BaseException as error:  # noqa: BLE001 - the rest of the group refers to what failed
            why = f"{type(error).__name__}: {error}"[:100]
            lost.update({name: why for name in group if name not in variables})
    return variables, lost


class _Sharing:
    """Which variables reach the same mutable object."""

    def __init__(self) -> None:
        self._owners: dict[int, str] = {}
        self._objects: list[object] = []  # kept, so that no id is used again
        self._groups: dict[str, list[str]] = {}

    def add(self, name: str, reached: list[object]) -> None:
        mutable = [
            each
            for each in reached
            if type(each) not in _IMMUTABLE and (not isinstance(each, _BY_NAME) or is_ours(each))
        ]
        self._objects += mutable
        group = self._groups[name] = [name]
        for owner in {self._owners.setdefault(id(each), name) for each in mutable}:
            if (other := self._groups[owner]) is not group:
                group += other
                self._groups.update(dict.fromkeys(other, group))

    def groups(self) -> list[list[str]]:
        return [sorted(group) for group in {id(g): g for g in self._groups.values()}.values()]
