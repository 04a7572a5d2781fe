"""Turn pictures into data URLs, of a size that every provider takes as it is."""

import base64
import io
import zlib
from collections.abc import Sequence
from typing import Any

from prime.core.errors import UsageError
from prime.core.events import Json

MAX_BYTES = 32 * 1024**2
MAX_PIXELS = 80_000_000
MAX_PICTURES = 20  # in a message, or from a cell
_LONGEST_SIDE = 1568
_FITTED_PIXELS = 1_150_000
_LOSSLESS_BYTES = 400_000
_FORMATS = "PNG", "JPEG", "GIF", "WEBP", "BMP"
_PNG = b"\x89PNG\r\n\x1a\n"


def fitted(content: bytes) -> str:
    """Return a picture as a data URL: scaled to fit, upright, and on a white background."""
    from PIL import Image, ImageOps

    try:
        image: Any = Image.open(io.BytesIO(_without_bad_metadata(content)), formats=_FORMATS)
        if len(content) > MAX_BYTES or image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode.startswith("I"):  # 16 bits, which a conversion would clip to white
            image = image.convert("I")
            brightest = image.getextrema()[1]
            image = image.point(lambda value: value * (255 / max(brightest, 255))).convert("L")
        scale = min(
            _LONGEST_SIDE / max(image.size), (_FITTED_PIXELS / image.width / image.height) ** 0.5
        )
        image.thumbnail([max(int(side * scale), 1) for side in image.size])
        image = ImageOps.exif_transpose(image).convert("RGBA")
    except Image.DecompressionBombError:
        limits = f"{MAX_BYTES // 1024**2} MiB or {MAX_PIXELS // 10**6} megapixels"
        raise UsageError(f"The picture is over {limits}. Scale it down.") from None
    except (OSError, ValueError, SyntaxError):
        raise UsageError(f"It is no whole picture. Save it as {', '.join(_FORMATS)}.") from None
    # Providers lay what is transparent on black, where a plot's black lines would vanish.
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    for kind in ("png", "jpeg"):
        file = io.BytesIO()
        image.save(file, kind, quality=85)
        if file.tell() <= _LOSSLESS_BYTES:
            break
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _without_bad_metadata(content: bytes) -> bytes:
    """Drop a PNG's optional chunks whose checksum is wrong, as browsers do and Pillow does not."""
    if not content.startswith(_PNG):
        return content
    kept = bytearray(_PNG)
    at = len(_PNG)
    # A chunk has its length, its type, its data and a checksum. All but the data have 4 bytes.
    while content[at + 4 : at + 8].isalpha():
        chunk = content[at : at + 12 + int.from_bytes(content[at : at + 4])]
        if chunk[4:5].isupper() or zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:]):
            kept += chunk
        at += len(chunk)
    return bytes(kept)


def attached(contents: Sequence[bytes]) -> list[str]:
    """Return a message's pictures as data URLs, or raise if there are too many."""
    if len(contents) > MAX_PICTURES:
        raise UsageError(f"A message has at most {MAX_PICTURES} pictures. Send them in several.")
    return list(map(fitted, contents))


def opened(picture: str) -> Any:
    """Return the Pillow image in a data URL."""
    from PIL import Image

    return Image.open(io.BytesIO(base64.b64decode(picture.partition(",")[2])), formats=_FORMATS)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def picture_part(picture: str) -> Json:
    return {"type": "image_url", "image_url": {"url": picture}}


def pictures_in(message: Json) -> list[str]:
    """Return the URLs of the pictures in a chat message."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
