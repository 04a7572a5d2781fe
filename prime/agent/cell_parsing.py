"""Find the cells that a reply means to run. A cell that is incomplete never runs."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from prime.agent.prompts import TOOL, tool_schema
from prime.core.events import Cell, Replied
from prime.core.text import well_formed
from prime.models.chunks import Completion, ToolCall, new_call_id
from prime.models.written_calls import WrittenCalls, written_calls

_PYTHON = {"python", "python3", "py", "ipython", "ipython3"}
_FENCE = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*([^\s`]*)[^`]*")
_LATE_FENCE = re.compile(r"(?<=[:.>])() ?(```)(\w+)\s*$")  # on the line of the prose before it
_PYTHON_FENCE = re.compile(r"(?<![`~])(?:`{3,}|~{3,})[ \t]*i?py", re.I)
_THOUGHT = re.compile(r"\s*<(think|thinking)>(.*?)(?:</\1>|\Z)\s*", re.S)
# Comments and one-line strings are matched only so that the quotes inside them are passed over.
_QUOTES = re.compile(r"""\"\"\"|'''|#.*|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?""")
_BARE_CALL_LINES = 50
_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])|(\\)')


@dataclass(frozen=True)
class CodeBlock:
    """A code block is the code inside a Markdown fence, whose closing line may be missing."""

    code: str
    closed: bool


def read_reply(model: str, completion: Completion, *, fences_run: bool) -> Replied:
    """Turn a completion into a reply with its reasoning, text and cells.

    Without `fences_run`, cells are tool calls, and a fenced block is only an illustration.
    """
    thought, text = split_thought(completion.text)
    cut_off = completion.finish == "length"
    cells = [_cell_of_call(call, cut_off=cut_off) for call in completion.calls]
    reasoning = completion.reasoning or thought
    # Where the chat template opens the thought, one that is cut off has no tag at all.
    has_thought = bool(reasoning) or text != completion.text
    may_be_thought = cut_off and not has_thought and not _PYTHON_FENCE.match(text.lstrip())
    block = next(python_blocks(text), None) if fences_run and not cells else None
    written = None if cells else written_calls(text, [tool_schema("")])
    if written and not (block and any(python_blocks(written.prose))):
        block = None
        text = written.prose
        cells = _written_cells(written, cut_off=cut_off)
    elif block:
        problem = None
        if not block.closed or may_be_thought:
            problem = "cut_off" if cut_off else "unclosed"
        cells = [Cell(new_call_id(), block.code, problem)]
    elif not cells and (call := _bare_call(text)):
        text = text.strip().removeprefix(call).strip()
        cells = [Cell(new_call_id(), call)]
    return Replied(model, text, cells, reasoning, bool(block), cut_off, completion.extra)


def prose_of(reply: Replied) -> str:
    """Return the text of a reply that comes before its cell."""
    return (_PYTHON_FENCE.split(reply.text, 1)[0] if reply.fenced else reply.text).strip()


def split_thought(text: str) -> tuple[str, str]:
    """Return the reasoning that some servers leave at the start of the text, and the rest."""
    if found := _THOUGHT.match(text):
        return found[2].strip(), text[found.end() :]
    # Some chat templates write the opening tag themselves.
    thought, closing, rest = text.partition("</think>")
    quoted = "<think>" in thought or rest[:1] in tuple("`'\"")
    if closing and not quoted and all(block.closed for block in python_blocks(thought)):
        return thought.strip(), rest.lstrip()
    return "", text


def python_blocks(text: str) -> Iterator[CodeBlock]:
    """Yield the Python blocks that are neither within a thought nor within another block."""
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    thinking = False
    for line in lines:
        tags = re.findall(r"(?<!`)</?think>", line)
        if tags:
            thinking = tags[-1] == "<think>"
        if not thinking and (opening := _FENCE.fullmatch(line) or _LATE_FENCE.search(line)):
            is_python = opening[3].lower() in _PYTHON
            block = _take_block(lines, opening[1], opening[2], is_python=is_python)
            if is_python:
                yield block


def _bare_call(text: str) -> str | None:
    """Return the call of `done` or `act` with which a reply opens, outside any cell.

    Some models write one where they should call the tool, and it would else be taken for their
    answer. Its argument must be a literal, so that prose about such a function does not run.
    """
    if not text.lstrip().startswith(("done(", "act(")):
        return None
    lines = text.strip().split("\n", _BARE_CALL_LINES)[:_BARE_CALL_LINES]
    for count in range(1, len(lines) + 1):
        code = "\n".join(lines[:count])
        with (
            warnings.catch_warnings(),
            contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        ):
            warnings.simplefilter("ignore")
            match ast.parse(code, mode="eval").body:
                case ast.Call(ast.Name(), [argument], []):
                    ast.literal_eval(argument)  # This raises unless it is a literal.
                    return code
            return None
    return None


def _take_block(lines: Iterator[str], indent: str, ticks: str, *, is_python: bool) -> CodeBlock:
    """Consume lines up to the fence that closes a block, or to the end if there is none."""
    code: list[str] = []
    quote = ""
    depth = 0
    for line in lines:
        fence = None if quote else _FENCE.fullmatch(line)
        if fence and fence[2].startswith(ticks):
            if not fence[3] and not depth:
                return CodeBlock("\n".join(code), closed=True)
            depth += 1 if fence[3] else -1  # a block within a file that `%%writefile` writes
        code.append(line.removeprefix(indent))
        if is_python and not code[0].startswith("%%"):
            quote = _open_quote(line, quote)
    return CodeBlock("\n".join(code), closed=False)


def _open_quote(line: str, quote: str) -> str:
    """Return the triple quote that is open after this line, given the one open before it."""
    position = 0
    while True:
        pattern = re.compile(rf"\\.|{quote}") if quote else _QUOTES
        if not (found := pattern.search(line, position)):
            return quote
        position = found.end()
        if found[0] in ('"""', "'''"):
            quote = "" if quote else found[0]


def _written_cells(written: WrittenCalls, *, cut_off: bool) -> list[Cell]:
    """Return the cells of tool calls that the model wrote out in its text."""
    if cut_off or not written.calls:
        return [Cell(new_call_id(), written.rest, "cut_off" if cut_off else "written_call")]
    calls = [
        ToolCall(None, new_call_id(), name, [json.dumps(arguments)])
        for name, arguments in written.calls
    ]
    return [_cell_of_call(call, cut_off=cut_off) for call in calls]


def _cell_of_call(call: ToolCall, *, cut_off: bool) -> Cell:
    code = _code_in(call.arguments)
    if call.name.rpartition(".")[2].lower() not in (*_PYTHON, TOOL, ""):
        return Cell(call.id, code or call.arguments, "unknown_tool", call.extra)
    if code is None:
        return Cell(call.id, call.arguments, "cut_off" if cut_off else "bad_arguments", call.extra)
    return Cell(call.id, well_formed(code), None, call.extra)


def _code_in(arguments: str) -> str | None:
    value = _decoded(arguments)
    if isinstance(value, str):  # encoded twice
        value = _decoded(value)
    if not isinstance(value, dict):
        return None
    code = value.get("code", next(iter(value.values())) if len(value) == 1 else None)
    return code if isinstance(code, str) else None


def _decoded(text: str) -> object:
    """Decode JSON despite the mistakes that models make in it, or return None.

    A missing end is never added, as that would pass off half a cell as a whole one.
    """
    text = text.strip()
    escaped = _ESCAPE.sub(lambda found: "\\\\" if found[1] else found[0], text)
    with contextlib.suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder(strict=False).raw_decode(escaped)
        # Anything more may be the rest of the code, after a quote that was not escaped.
        if not escaped[end:].strip("} \n"):
            return value
    with (
        contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.literal_eval(text)
    return None
