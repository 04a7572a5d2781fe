"""An answer reads the same in the TUI and in an export as the model wrote it."""

import json

import pytest
from markdown_it import MarkdownIt
from textual.app import App

from prime.app.export import to_markdown, to_notebook
from prime.core import events as e
from prime.tui.blocks import Prose


async def test_the_tui_keeps_what_only_looks_like_markup():
    texts = [
        "List<String>, in /data/<id>/cache",
        "<div>handlers[0](x) &amp; <!-- more -->",
        r"__init__.py, 2*3*4, src/*/lib/*.py and \\host\.git",
    ]
    async with App().run_test() as pilot:
        await pilot.app.mount(prose := Prose())
        await prose.show("\n\n".join(texts))

        assert [str(each.content) for each in prose.query("MarkdownParagraph")] == texts


@pytest.mark.parametrize("export", [to_markdown, to_notebook])
def test_an_export_keeps_code_and_has_no_live_markup(export):
    answer = "A `Box<T>` or <b>List<String> ![a](b.png)\n\n```rust\nVec<u8> = vec![1];\n```"
    text = export([e.Record("s", 1, 0, e.TurnEnded("done", answer))])
    markdown = json.loads(text)["cells"][0]["source"] if export is to_notebook else text
    page = MarkdownIt().render(markdown)

    assert "`Box<T>`" in markdown and "> Vec<u8> = vec![1];\n" in markdown and markdown.isascii()
    assert "&lt;b&gt;List&lt;String&gt; ![a](b.png)" in page
