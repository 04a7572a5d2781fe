"""Rows are packed as a prefix tree, so that a token which several share is computed once."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from prime_trainer.episodes import common_start
from prime_trainer.rows import TokenRow


class Branch(NamedTuple):
    """A branch is the tokens from one fork of the tree to the next."""

    size: int
    depth: int  # how many branches lead up to it


@dataclass
class Pack:
    """A pack holds rows as one prefix tree, for one forward pass.

    Its tokens lie in depth-first order, so each is seen by those from itself up to its end.
    """

    rows: list[TokenRow] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)  # for each place of each row: the token before
    _ends: list[int] = field(default_factory=list)
    _path: list[int] = field(default_factory=list)  # where the last row's tokens lie

    @property
    def ends(self) -> list[int]:
        """Return, for each token, the index just past its last descendant."""
        return [end or len(self.tokens) for end in self._ends]

    @property
    def is_line(self) -> bool:
        """Return whether the tree has no fork."""
        return len(self._path) == len(self.tokens)

    def branches(self) -> list[Branch]:
        found: list[Branch] = []
        at = 0
        above: list[int] = []  # the ends of the branches that lead here
        offsets = (place - position for place, position in enumerate(self.positions))
        for (end, _), tokens in groupby(zip(self.ends, offsets, strict=True)):
            above = [each for each in above if each > at]
            found.append(Branch(len(list(tokens)), len(above)))
            above.append(end)
            at += found[-1].size
        return found

    def common(self, row: TokenRow) -> int:
        """Return how many first tokens a row shares with the last one added."""
        return common_start(self.rows[-1].tokens, row.tokens) if self.rows else 0

    def add(self, row: TokenRow) -> None:
        common = self.common(row)
        size = len(self.tokens)
        for left in self._path[common:]:
            self._ends[left] = size
        self.rows.append(row)
        self.tokens += row.tokens[common:]
        self.positions += range(common, len(row.tokens))
        self._ends += [0] * (len(row.tokens) - common)
        self._path[common:] = range(size, len(self.tokens))
        self.sources += [self._path[place - 1] for place in row.places]


def pack(rows: Iterable[TokenRow], most: int, *, branches: bool) -> list[Pack]:
    """Sort rows into packs of up to `most` tokens, which fork only if `branches` is set.

    A longer row gets a pack of its own, or joins the rows that it extends.
    """
    packs = [Pack()]
    for row in sorted(rows, key=lambda row: row.tokens):
        last = packs[-1]
        common = packs[-1].common(row)
        extends = last.is_line and common == len(last.tokens)
        fits = branches and len(last.tokens) + len(row.tokens) - common <= most
        if not (extends or fits):
            packs.append(Pack())
        packs[-1].add(row)
    return [each for each in packs if each.rows]


def share(rows: Iterable[TokenRow], parts: int) -> list[list[TokenRow]]:
    """Split rows into parts of about equal work, keeping shared prefixes together."""
    whole = Pack()
    sizes = [0]
    for row in sorted(rows, key=lambda row: row.tokens):
        whole.add(row)
        sizes.append(len(whole.tokens))
    found: list[list[TokenRow]] = [[] for _ in range(parts)]
    for row, (before, after) in zip(whole.rows, pairwise(sizes), strict=True):
        found[(before + after) * parts // (2 * sizes[-1] + 1)].append(row)
    return found
