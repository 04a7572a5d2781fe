"""Split a reply that is still streaming into the parts that it will have."""

import json
import re

from prime.agent.cell_parsing import split_thought
from prime.core.events import Delta
from prime.core.text import well_formed

# The latest call's argument, up to the last escape that has come whole.
_CODE = re.compile(r'\{\s*"\w+"\s*:\s*"((?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+)')


class StreamingReply:
    """A streaming reply collects deltas, so that a front end can show it as it grows."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[str]] = {"reasoning": [], "text": [], "code": []}

    def feed(self, delta: Delta) -> None:
        self._pieces[delta.part].append(delta.text)

    def parts(self) -> tuple[str, str, list[str]]:
        """Return the reasoning, the text and the code of each call, as far as they have come."""
        for pieces in self._pieces.values():
            pieces[:] = ["".join(pieces)]
        [reasoning], [text], [arguments] = self._pieces.values()
        if "<thinking>".startswith(text.strip()):  # It may be the start of an opening tag.
            text = ""
        thought, text = split_thought(text)
        codes = [json.loads(f'"{code}"', strict=False) for code in _CODE.findall(arguments)]
        return well_formed(reasoning or thought), well_formed(text), list(map(well_formed, codes))
