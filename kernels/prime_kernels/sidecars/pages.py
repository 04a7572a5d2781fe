"""This sidecar turns a web page, a PDF or a text file into text, for `web.fetch`."""

import io
import logging
import mimetypes
import re
from pathlib import Path
from urllib.parse import urljoin

import httpx2

MAX_BYTES = 50 * 1024**2
_TIMEOUT_SECONDS = 30
_HEADERS = {"User-Agent": "Mozilla/5.0 (compatible; Prime)"}
_CLUTTER = "script, style, noscript, template, svg, iframe, nav, body > footer, [hidden]"


def fetch(location: str) -> str:
    """Return the text at a URL or an absolute path. HTML becomes Markdown."""
    if location.startswith("/") and Path(location).is_file():
        with Path(location).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
            charset = None
        kind = mimetypes.guess_type(location)[0] or ""
    elif "://" in location:
        location, kind, charset, content = _download(location)
    else:
        raise ValueError(f"There is no file {location}. Start a URL with https:// or http://.")
    if len(content) > MAX_BYTES:
        raise ValueError(f"It is over {MAX_BYTES // 1024**2} MiB. Download it with curl.")
    if content.lstrip().startswith(b"%PDF-"):
        return _pdf_text(content)
    if "html" in kind:
        return _html_as_markdown(content, charset, location)
    from bs4 import UnicodeDammit  # which decodes the HTML too

    known = [charset] if charset else []
    text = UnicodeDammit(content, known, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text[:1024]:
        raise ValueError(f"It is {kind or 'binary'}, and no text. Download it with curl.")
    return text


def _download(url: str) -> tuple[str, str, str | None, bytes]:
    """Return the final URL, the content type, the charset and the content."""
    try:
        with httpx2.stream(
            "GET", url, headers=_HEADERS, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            if not response.is_success:
                raise ValueError(f"{url} answers {response.status_code} {response.reason_phrase}.")
            content = bytearray()
            for piece in response.iter_bytes():
                content += piece
                if len(content) > MAX_BYTES:
                    break
    except httpx2.HTTPError as error:
        remedy = "If the sandbox has no network, ask with request(network=True)."
        raise ValueError(f"{url} could not be had: {error}. {remedy}") from error
    kind = response.headers.get("content-type", "").lower()
    return str(response.url), kind, response.charset_encoding, bytes(content)


def _pdf_text(content: bytes) -> str:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it remarks on flaws that it gets past
    try:
        pages = [page.extract_text().strip() for page in pypdf.PdfReader(io.BytesIO(content)).pages]
    except pypdf.errors.PyPdfError as error:
        raise ValueError(f"The PDF is damaged, or needs a password: {error}") from error
    if not any(pages):
        raise ValueError("The PDF has no text, and may be a scan. Show its pages as pictures.")
    return "\n\n".join(f"[page {n}]\n{text}" for n, text in enumerate(pages, 1))


def _html_as_markdown(content: bytes, charset: str | None, url: str) -> str:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(content, "lxml", from_encoding=charset)
    for each in page.select(_CLUTTER):
        each.extract()
    for link in page.select("a[href]"):
        link["href"] = urljoin(url, str(link["href"]))
    for image in page.select("img[src]"):
        source = str(image["src"])
        image["src"] = "" if source.startswith("data:") else urljoin(url, source)
    title = page.title.extract().get_text().strip() if page.title else ""
    converter = MarkdownConverter(
        heading_style="atx", escape_asterisks=False, escape_underscores=False
    )
    text = converter.convert_soup(
        page.main if page.main and page.main.text.strip() else page
    ).strip()
    text = text or "[The page has no text. If it needs JavaScript, use browser.open.]"
    return re.sub(r"\n{3,}", "\n\n", f"{title}\n\n{text}").strip()
