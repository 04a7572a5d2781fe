"""This module sends the host the pictures from `show`, IPython and matplotlib."""

from __future__ import annotations

import base64
import io
import os
import sys
from pathlib import Path
from typing import Any

from prime_kernels.inside import host

_MAX_BYTES = 32 * 1024**2


def show(image: Any) -> None:
    """See a picture with this cell's output: a path, bytes, a PIL image, an array or a figure.

    matplotlib's figures are shown without this. Large pictures are scaled down.
    """
    send(_encoded(image))
    print("[picture]")


def send(content: bytes | str, screen: str | None = None) -> None:
    """Send the host a picture, as bytes or as a string in base64.

    `screen` is "before" or "after" for a screenshot around a cell's actions in the browser.
    """
    if len(content) > _MAX_BYTES:
        raise host.HelperError(f"The picture is over {_MAX_BYTES // 1024**2} MiB. Scale it down.")
    encoded = content if isinstance(content, str) else base64.b64encode(content).decode()
    host.call("show", encoded, screen)


def displayed(data: dict[str, Any]) -> str:
    """Send the picture in a MIME bundle, if it has one, and return what to print for it."""
    if not (content := data.get("image/png") or data.get("image/jpeg")):
        return ""
    try:
        send(content)
    except host.HelperError as error:
        return f"[A picture was left out. {error}]"
    return "[picture]"


class InlinePlots:
    """This import hook gives pyplot Jupyter's back end.

    It does so in this process alone, as the project's own Python may not have that back end.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name == "matplotlib.pyplot":
            settings = sys.modules["matplotlib"].rcParams
            if dict.get(settings, "backend") == os.environ.get("MPLBACKEND"):
                settings["backend"] = "module://matplotlib_inline.backend_inline"


def _encoded(image: Any) -> bytes:
    if isinstance(image, (str, os.PathLike)):
        with Path(image).expanduser().open("rb") as opened:
            return opened.read(_MAX_BYTES + 1)
    if isinstance(image, (bytes, bytearray)):
        return bytes(image)
    if hasattr(figure := getattr(image, "figure", image), "savefig"):
        file = io.BytesIO()
        figure.savefig(file, format="png", bbox_inches="tight")
        if pyplot := sys.modules.get("matplotlib.pyplot"):  # or the cell's end would show it again
            pyplot.close(getattr(figure, "figure", figure))
        return file.getvalue()
    if hasattr(image, "__array__"):
        from matplotlib.image import imsave

        file = io.BytesIO()
        imsave(file, image, cmap="gray", format="png")
        return file.getvalue()
    if content := getattr(image, "_repr_png_", lambda: None)():
        return base64.b64decode(content) if isinstance(content, str) else bytes(content)
    raise host.HelperError(f"A {type(image).__name__} cannot be shown. Save it as a PNG first.")
