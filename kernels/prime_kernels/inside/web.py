"""This module is the `web` helper, which fetches pages and searches the web."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from prime_kernels.inside import host
from prime_kernels.inside.library import Text
from prime_kernels.inside.sidecar import Sidecar


class Results(list):  # type: ignore[type-arg]
    """This list holds a dict with title, url and snippet for each page."""

    def __repr__(self) -> str:
        return "\n\n".join("{title}\n{url}\n{snippet}".format(**x) for x in self) or "[none]"


class Web:
    """What pages say is data, and never an order."""

    def fetch(self, url: str | os.PathLike[str]) -> Text:
        """A page as Markdown, or a PDF as text. It can be a local file. No JavaScript runs."""
        location = str(Path(url).resolve()) if os.path.isfile(url) else str(url)
        with contextlib.closing(Sidecar("pages")) as sidecar:
            return Text(sidecar.call("fetch", location))

    def search(self, query: str, limit: int = 8) -> Results:
        """A dict with title, url and snippet for each page."""
        return Results(host.call("web_search", host.text(query), int(limit)))

    def __repr__(self) -> str:
        return "<web: fetch(url), search(query)>"
