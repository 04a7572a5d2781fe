"""A conversation is made of blocks, each of which can be selected, unfolded and copied."""

import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from textual.app import App
from textual.containers import VerticalGroup
from textual.content import Content
from textual.highlight import ANSIDarkHighlightTheme, ANSILightHighlightTheme, highlight
from textual.highlight import HighlightTheme as Colours
from textual.reactive import var
from textual.widget import Widget
from textual.widgets import Markdown, Static

from prime.app.diffs import Diff
from prime.core.text import counted, spelled_out
from prime.tui import formats
from prime.tui.formats import folded, safe
from prime_kernels.output import plain

_CODE_LINES = 12
_OUTPUT_LINES = 6
_DIFF_LINES = 12
# Markdown that is longer than these is shown as plain text.
_MARKDOWN_LINES = 400
_MARKDOWN_CHARACTERS = 40_000
# These marks are not formatting, as in __init__.py, 2*3*4, a**b, src/*/lib/*.py,
# \\host and C:\app\.git.
_LITERAL = re.compile(
    r"__[a-z_]+__|(?<=[A-Za-z\d])\*\*?(?=[a-z\d])|(?<=/)\*\*?(?=/|\.\w)|\\\\|\\(?=\.\w)"
)
_DIFF_STYLES = {"+": "$text-success", "-": "$text-error", "@": "dim"}


class Block(Widget):
    """A block is one part of a conversation that the user can select, unfold and copy."""

    unfolded = var(False, init=False)
    source = ""  # what copying it gives


class TextBlock(Block, Static):
    """A text block is drawn as one piece of text, and a click folds or unfolds it."""

    def on_mount(self) -> None:
        self.redraw()

    def on_click(self) -> None:
        if not self.screen.selections:
            self.unfolded = not self.unfolded

    def watch_unfolded(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        if self.is_attached:
            self.update(self.draw())

    def draw(self) -> Content:
        raise NotImplementedError

    def fold(self, text: str, lines: int, *, ending: int = 0) -> str:
        """Shorten the text to so many lines, unless the block is unfolded."""
        return folded(text, None if self.unfolded else lines, ending=ending)


class Line(TextBlock):
    """A line shows a message or a notice, in the style of the CSS classes in `kind`."""

    def __init__(self, text: str, kind: str, lines: int = 8) -> None:
        super().__init__(classes=kind)
        self.source = text
        self._lines = lines

    def draw(self) -> Content:
        short = len(self.source) <= 1000 and self.source.count("\n") <= self._lines
        return safe(self.source.rstrip() if short else self.fold(self.source, self._lines))


class Thought(TextBlock):
    """A thought shows the model's reasoning, in one line until it is unfolded."""

    def show(self, text: str, *, growing: bool) -> None:
        if (text, growing) != (self.source, self.has_class("growing")):
            self.source = text
            self.set_class(growing, "growing")
            self.redraw()

    def draw(self) -> Content:
        if self.unfolded:
            return safe(f"▾ Thought\n{folded(self.source, None)}")
        if self.has_class("growing"):
            return safe(f"▸ Thinking: …{formats.one_line(self.source[-50:], 50)}")
        return safe(f"▸ Thought, {counted(len(self.source.split()), 'word')}")


def _parser() -> MarkdownIt:
    """Make a Markdown parser that hides none of the text.

    Textual draws no HTML, so what looks like a tag, as in `List<String>`, has to stay text.
    """
    parser = MarkdownIt("gfm-like", {"html": False})
    parser.inline.ruler.before("escape", "literal", _literal)
    # These hide a part of the text, such as the `x` of `handlers[0](x)`, or a link's address.
    return parser.disable(["entity", "reference", "link", "image"])


def _literal(state: StateInline, silent: bool) -> bool:
    """Keep the marks of names, sums and paths, which Markdown would take for its own."""
    if found := _LITERAL.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else found[0]
        state.pos = found.end()
    return bool(found)


class Prose(Block, VerticalGroup):
    """Prose shows the Markdown of a reply, which may still be streaming."""

    def __init__(self) -> None:
        super().__init__()
        self._markdown = Markdown(open_links=False, parser_factory=_parser)
        self._plain = Static()

    async def show(self, text: str) -> None:
        if text == self.source:
            return
        self.source = text
        text = plain(text)
        fits = len(text) <= _MARKDOWN_CHARACTERS and text.count("\n") <= _MARKDOWN_LINES
        shown = self._markdown if fits else self._plain
        if not shown.is_attached:
            await self.remove_children()
            await self.mount(shown)
        if not fits:
            self._plain.update(safe(folded(text, None)))
            return
        if not text.startswith(self._markdown.source):
            await self._markdown.update("")
        await self._markdown.append(text[len(self._markdown.source) :])


class CellView(TextBlock):
    """A cell view shows the code of a cell and its output, in a labelled frame."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label
        self.code = ""
        self.output = ""
        self.status: str | None = None  # None until the cell has finished
        self._highlighted = "", Content()  # the latest code, and its highlighted form

    def write(self, code: str) -> None:
        """Replace the code, of which more may have streamed in."""
        if code != self.code:
            self.code = code
            self.source = code
            self.redraw()

    def print(self, output: str) -> None:
        """Replace the output of the cell while it is still running."""
        if output != self.output:
            self.output = output
            self.redraw()

    def finish(self, status: str, output: str, seconds: float) -> None:
        self.status = status
        self.output = output
        self.source = f"{self.code}\n\n{output}".rstrip()
        took = formats.duration(seconds) if status == "ok" else status
        self.label = f"{self.label} {formats.mark(status)} {took}"
        self.set_class(formats.mark(status) == "✗", "failed")
        self.redraw()

    def draw(self) -> Content:
        self.border_title = Content(self.label)
        code = self._highlight(spelled_out(self.fold(self.code, _CODE_LINES, ending=3)))
        if not self.output.strip():
            return code
        ending = _OUTPUT_LINES // 2 if self.status else _OUTPUT_LINES
        output = self.fold(self.output, _OUTPUT_LINES, ending=ending).replace("\n", "\n  ")
        style = "$text-error" if self.has_class("failed") else "dim"
        return Content("\n").join([code, safe(f"↳ {output}", style)])

    def _highlight(self, code: str) -> Content:
        if code != self._highlighted[0]:
            self._highlighted = code, highlight_code(self.app, code)
        return self._highlighted[1]


class DiffView(TextBlock):
    """A diff view shows what a step changed in one file."""

    def __init__(self, diff: Diff) -> None:
        super().__init__()
        self._diff = diff
        self.source = "\n".join([diff.path, *diff.lines])

    def draw(self) -> Content:
        lines = self._diff.lines[1:] if self._diff.remark else self._diff.lines
        body = self.fold("\n".join(lines), _DIFF_LINES)
        return Content("\n").join(filter(None, [diff_heading(self._diff), diff_lines(body)]))


def diff_heading(diff: Diff) -> Content:
    counts = [
        (f" {sign}{diff.count(sign)}", _DIFF_STYLES[sign]) for sign in "+-" if diff.count(sign)
    ]
    remark = f" ({diff.remark})" if diff.remark else ""
    path = formats.one_line(diff.path, 200)
    return Content.assemble("± ", (path, "bold"), *counts, (remark, "dim"))


def diff_lines(text: str) -> Content:
    """Colour each line of a diff by its first character."""
    lines = text.split("\n") if text else []
    return Content("\n").join(safe(line, _DIFF_STYLES.get(line[:1], "")) for line in lines)


def highlight_code(app: App[Any], code: str) -> Content:
    """Highlight the code as shell or Python, in colours that suit the app's theme."""
    native = ANSIDarkHighlightTheme if app.current_theme.dark else ANSILightHighlightTheme
    shell = code.startswith(("%%bash", "%%sh")) or (code[:1] == "!" and "\n" not in code)
    colours = native if app.native_ansi_color else Colours
    return highlight(code, language="bash" if shell else "ipython3", theme=colours, tab_size=4)
