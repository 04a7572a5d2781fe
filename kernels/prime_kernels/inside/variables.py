"""This module saves variables as chunks, and loads them again.

Each is pickled alone, so that one that fails or changes does not affect the others. Those that turn
out to share an object are then pickled as a group, which keeps `a is b` true.

A large group is not read again while no code has used its names (see `usage`), and the parts of it
that something else holds are the same (see `references`).
"""

from __future__ import annotations

import pickle
import sys
import types
from typing import Any, NamedTuple

from prime_kernels.inside.chunks import Chunk, Folder, TooLarge, Writer
from prime_kernels.inside.pickling import SnapshotPickler, is_ours
from prime_kernels.inside.references import Survey, is_dtype, memory_owner
from prime_kernels.inside.usage import ANY_NAME, Usage

Group = dict[str, list[Chunk]]  # in the order in which they must be loaded

_SAVES_BETWEEN_TRIES = 10
_LARGE_BYTES = 100_000
_LARGE_MEMO_BYTES = 1024**2
_IMMUTABLE = {str, bytes, tuple, frozenset, types.CodeType}
_BY_NAME = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


class _Saved(NamedTuple):
    """This record holds a large group as last written, and what would show that it has changed."""

    group: Group
    identities: dict[str, int]
    exposed: list[object]  # the parts that code can change without naming a variable
    exposed_chunks: list[Chunk]


class Saver:
    """The saver writes variables, and skips the large ones that cannot have changed."""

    def __init__(self, folder: Folder, usage: Usage) -> None:
        self._folder = folder
        self._usage = usage
        self._texts: dict[str, tuple[object, Group]] = {}  # cannot change, so are hashed once
        self._large: list[_Saved] = []
        self._too_large: dict[str, tuple[object, str]] = {}
        self._saves = 0
        self.sizes: dict[str, int] = {}  # of the variables, as they were last pickled

    def forget(self) -> None:
        """Read every variable at the next save, as something other than a cell has set them."""
        self._large = []

    def save(self, variables: dict[str, Any]) -> tuple[list[Group], dict[str, str]]:
        """Save the variables. Return the groups, and the reason for each that cannot be saved."""
        self._saves += 1
        self._texts = {
            name: saved for name, saved in self._texts.items() if variables.get(name) is saved[0]
        }
        self.sizes = {name: size for name, size in self.sizes.items() if name in variables}
        unsaved: dict[str, str] = {}
        alone: dict[str, list[Chunk]] = {}
        changed = self._find_changed(variables, alone, unsaved)
        groups = [group for _, group in self._texts.values()]
        groups += [saved.group for saved in self._large]
        for names in changed:
            # The largest first, where its bytes do not depend on the others.
            names.sort(key=lambda name: -self.sizes[name])
            try:
                groups.append(self._save_group(names, variables, alone[names[0]]))
            except BaseException as error:  # noqa: BLE001 - a value's own code runs here
                unsaved.update(dict.fromkeys(names, str(error)[:100]))
        return sorted(groups, key=list), unsaved

    def _find_changed(
        self, variables: dict[str, Any], alone: dict[str, list[Chunk]], unsaved: dict[str, str]
    ) -> list[list[str]]:
        """Return the groups to save. Each of their variables is pickled into `alone`."""
        sharing = _Sharing()
        candidates = self._large
        self._large = []
        used = self._usage.take(wanted=bool(candidates))
        kept = [each for each in candidates if self._is_unchanged(each, variables, used, sharing)]
        del candidates  # whose references would make objects look exposed
        if kept:
            self._usage.watch(variables)
        while True:
            done = {*self._texts, *alone, *unsaved, *(name for each in kept for name in each.group)}
            for name in (name for name in variables if name not in done):
                try:
                    alone[name] = self._try_alone(name, variables[name], sharing)
                except BaseException as error:  # noqa: BLE001 - a value's own code runs here
                    unsaved[name] = str(error)[:100] or type(error).__name__
                    self.sizes.pop(name, None)
            # A group that has gained a member must be written with it.
            separate = [each for each in kept if sharing.is_group(set(each.group))]
            if len(separate) == len(kept):
                break
            kept = separate
        self._large = kept
        groups = ([name for name in names if name in alone] for names in sharing.groups())
        return [names for names in groups if names]

    def _is_unchanged(
        self, saved: _Saved, variables: dict[str, Any], used: set[str], sharing: _Sharing
    ) -> bool:
        if ANY_NAME in used or not used.isdisjoint(saved.group):
            return False
        if any(id(variables.get(name)) != known for name, known in saved.identities.items()):
            return False
        if not all(map(self._folder.has, saved.group.values())):
            return False
        try:
            chunks, reached = _pickled(saved.exposed)
        except BaseException:  # noqa: BLE001 - a value's own code runs here
            return False
        if chunks != saved.exposed_chunks:
            return False
        for name in saved.group:
            sharing.add(name, reached)  # which has the list itself, and so joins them
        return True

    def _save_group(self, names: list[str], variables: dict[str, Any], first: list[Chunk]) -> Group:
        is_text = type(variables[names[0]]) in (str, bytes)
        # This comes before the write, so that what a thread changes meanwhile shows next time.
        exposed = None if is_text else self._find_exposed(names, variables)
        group = {names[0]: first}
        if exposed or len(names) > 1 or not self._folder.has(first):
            group = self._write({name: variables[name] for name in names})
        if is_text:
            self._texts[names[0]] = variables[names[0]], group
        elif exposed:
            self._large.append(
                _Saved(group, {name: id(variables[name]) for name in names}, *exposed)
            )
        return group

    def _find_exposed(
        self, names: list[str], variables: dict[str, Any]
    ) -> tuple[list[object], list[Chunk]] | None:
        """Return a group's exposed parts and their chunks, or None if all of it must be read."""
        size = sum(self.sizes[name] for name in names)
        if size < _LARGE_BYTES or not self._usage.watch(variables).isdisjoint([ANY_NAME, *names]):
            return None
        try:
            survey = Survey([variables[name] for name in names])
            # The survey has counted the namespace's references, and `variables` has as many.
            exposed = survey.exposed(
                [id(variables[name]) for name in names] + self._usage.results()
            )
            return exposed, _pickled(exposed, limit=size // 2)[0]
        except Exception:  # noqa: BLE001 - too much is exposed, or a part does not pickle alone
            return None

    def _try_alone(self, name: str, value: Any, sharing: _Sharing) -> list[Chunk]:
        """Return one variable's chunks without writing them, and note what it reaches."""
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
        if sys.getsizeof(pickler) < _LARGE_MEMO_BYTES:
            sharing.add(name, _memoized(pickler))
        else:
            del pickler  # whose references would make every object look shared
            sharing.add(name, _possibly_shared(value))
        self.sizes[name] = writer.size
        return writer.take()

    def _write(self, variables: dict[str, Any]) -> Group:
        writer = Writer(self._folder)
        group = {}
        pickler = SnapshotPickler(writer)
        for name, value in variables.items():
            pickler.dump(value)
            group[name] = writer.take()
        return group


def _pickled(value: object, limit: int | None = None) -> tuple[list[Chunk], list[object]]:
    """Return a value's chunks without writing them, and the objects that it reaches."""
    writer = Writer(None, limit)
    pickler = SnapshotPickler(writer)
    pickler.dump(value)
    return writer.take(), _memoized(pickler)


def _memoized(pickler: SnapshotPickler) -> list[object]:
    return [entry[1] for entry in pickler.memo.copy().values()]


def _possibly_shared(value: object) -> list[object]:
    """Return the parts that another variable may hold. A copy of the memo would dwarf the value."""
    try:
        survey = Survey([value])
        return [*survey.shared.values(), *_pickled(list(survey.opaque.values()))[1]]
    except Exception:  # noqa: BLE001 - too much is opaque, or a part does not pickle alone
        return _pickled(value)[1]


def load(folder: Folder, groups: list[Group]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the variables, and the reason for each one that cannot be loaded."""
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
    """This index groups the variables that reach the same mutable object."""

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
        # One instance of each type shows whether all of them need a closer look.
        samples = dict(zip(map(type, mutable), mutable))
        dtypes = {cls for cls, each in samples.items() if is_dtype(each)}
        arrays = {cls for cls in samples if cls.__name__ == "ndarray"}
        mutable = [
            memory_owner(each) if type(each) in arrays else each
            for each in mutable
            if type(each) not in dtypes
        ]
        self._objects += mutable
        group = self._groups.setdefault(name, [name])
        for owner in {self._owners.setdefault(id(each), name) for each in mutable}:
            if (other := self._groups[owner]) is not group:
                group += other
                self._groups.update(dict.fromkeys(other, group))

    def is_group(self, names: set[str]) -> bool:
        return set(self._groups[min(names)]) == names

    def groups(self) -> list[list[str]]:
        return [sorted(group) for group in {id(g): g for g in self._groups.values()}.values()]
