"""This module reads the rows of a suite's file, in JSON, YAML, TOML or a table."""

import csv
import io
import json
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prime_text import unfenced

# The names that other tools have for a field. They count only where it is missing.
SYNONYMS = {
    "id": ["task_id"],
    "prompt": ["question", "input", "problem", "instruction", "query", "task"],
    "answer": ["target", "expected", "expected_answer", "expected_output", "ideal", "output"],
}
_STRUCTURED = "files", "check_files", "editable"  # in a table, such a cell holds JSON
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,]+|(?://|#).*)*")
# Strings are matched too, so that a comma within one is passed over.
_TRAILING_COMMA = re.compile(r"""("(?:[^"\\\n]|\\.)*+")|,(?=\s*[}\]])""")
_COPIED_SPACE = re.compile(r"^([ -]*\w+:)\xa0", re.M)  # a no-break one, as from a web page
_RULE = re.compile(r"\|?(:?-{3,}:? *\|)+(:?-{3,}:? *)?")  # below the header of a Markdown table
_TITLE_ROWS = 20  # that may stand above a table's header

Rows = Iterator[tuple[str, Any]]  # each with its place, for messages


class RowError(ValueError):
    """A row cannot be read. The message gives its place, the cause and the remedy."""


def read_rows(text: str, suffix: str) -> Rows:
    """Yield the rows. A number stays text, so that the answer 1.50 is not 1.5."""
    text = unfenced(text)
    reader = _json if re.match(r"\s*\{", text) else _READERS.get(suffix.lower(), _json)
    for place, value in reader(text):
        if listed := _tasks_within(value, place):
            yield from ((f"task {number}", each) for number, each in enumerate(listed, 1))
        else:
            yield place, value


def field_name(written: object) -> str:
    """Return a column's name in lower case, with underscores between its words."""
    return re.sub(r"[\s-]+", "_", str(written).strip().lower())


def once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict. Raise ValueError if a key comes twice."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("A key is there twice. Remove one")
    return fields


def _has_field(names: Iterable[object], field: str) -> bool:
    return not {field, *SYNONYMS.get(field, [])}.isdisjoint(map(field_name, names))


def _is_task(value: Any) -> bool:
    return isinstance(value, dict) and _has_field(value, "prompt")


def _tasks_within(value: Any, place: str) -> list[Any] | None:
    """Return the tasks of a value that holds several, or None if it is a single row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if _is_task(value):
        return _from_columns(value)
    lists = {
        name: each
        for name, each in value.items()
        if isinstance(each, list) and any(map(_is_task, each))
    }
    if len(lists) > 1:
        remedy = "Join them, and give each task a split"
        raise RowError(f"{place}: {' and '.join(lists)} are each a list of tasks. {remedy}")
    if lists:  # as in {"tasks": [...]}
        return next(iter(lists.values()))
    holds_only_objects = all(isinstance(each, dict) for each in value.values())
    if holds_only_objects and any(map(_is_task, value.values())):  # tasks by their ids
        return [
            task if _has_field(task, "id") else {"id": key} | task for key, task in value.items()
        ]
    return None


def _from_columns(columns: dict[str, Any]) -> list[Any] | None:
    """Return the rows of a table as pandas saves it: each column maps row numbers to cells."""
    numbers = next(iter(columns.values()))
    if not all(isinstance(x, dict) and x.keys() == numbers.keys() for x in columns.values()):
        return None
    if not all(map(str.isdigit, numbers)):
        return None
    return [{name: cells[number] for name, cells in columns.items()} for number in numbers]


class _Literal(str):
    """A literal is a number or a truth value, kept as it was spelled."""


def spelled(value: Any) -> Any:
    """Return a row's value with its numbers as text, so that `1.50` stays as it is."""
    return _map_literals(value, str)


def typed(value: Any) -> Any:
    """Return a row's value with its numbers and truth values as Python's own."""
    import yaml

    def read(literal: str) -> Any:
        try:
            return json.loads(literal)
        except ValueError:  # It is in one of YAML's own spellings, such as `yes`.
            return yaml.safe_load(literal)

    return _map_literals(value, read)


def _map_literals(value: Any, convert: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_literals(each, convert) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_literals(each, convert) for each in value]
    return convert(value) if isinstance(value, _Literal) else value


def _constant(word: str) -> str | None:
    """Return None for NaN, which is how a DataFrame's empty cell is written."""
    return None if word == "NaN" else word


_DECODER = json.JSONDecoder(
    parse_int=_Literal, parse_float=_Literal, parse_constant=_constant, object_pairs_hook=once
)


def _json(text: str) -> Rows:
    """Read values one after another, on any number of lines, or the items of one array."""
    if re.search(r",\s*[}\]]", text):  # the substitution is slow for a large suite
        text = _TRAILING_COMMA.sub(r"\1", text)
    position = _skip(text, 0)
    line = 1
    counted = 0
    end = len(text.rstrip())
    if text.startswith("[", position):
        if text[end - 1] != "]":
            raise RowError("at its end: The array is not closed. End it with ]")
        position = _skip(text, position + 1)
        end -= 1
    while position < end:
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            remedy = "Write each task as a JSON object, or name a table .csv"
            cause = re.sub(" (starting )?at$", "", error.msg)
            raise RowError(
                f"line {error.lineno}: {cause} at column {error.colno}. {remedy}"
            ) from None
        except (ValueError, RecursionError) as error:
            raise RowError(f"line {line}: {error}") from error
        yield f"line {line}", value
        position = _skip(text, position)


def _skip(text: str, position: int) -> int:
    """Return the position after any spaces, commas and comments that start at `position`."""
    between = _BETWEEN_OBJECTS.match(text, position)
    return between.end() if between else position


def _yaml(text: str) -> Rows:
    import yaml

    text = _COPIED_SPACE.sub(r"\1 ", text)
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            # A few lines of those can stand for gigabytes.
            raise RowError("as YAML: It has an alias. Write the value in place of its *name")
        for number, node in enumerate(yaml.compose_all(text, yaml.SafeLoader), 1):
            if (value := _as_text(node)) is not None:
                yield f"task {number}", value
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        remedy = "Indent with spaces, and quote a text that has a colon"
        raise RowError(f"as YAML: {cause}. {remedy}") from error


def _as_text(node: Any) -> Any:
    """Convert a YAML node, keeping each scalar as text.

    YAML's own types would make False of the answer `no`, and 8 of `010`.
    """
    if node.id == "scalar":
        if node.tag.endswith((":int", ":float", ":bool")):
            return _Literal(node.value)
        return None if node.tag.endswith(":null") else node.value
    if node.id == "sequence":
        return list(map(_as_text, node.value))
    try:
        return once([(str(key.value), _as_text(value)) for key, value in node.value])
    except ValueError as error:
        raise RowError(f"line {node.start_mark.line + 1}: {error}") from error


def _toml(text: str) -> Rows:
    try:
        yield "task 1", tomllib.loads(text, parse_float=_Literal)
    except (ValueError, RecursionError) as error:
        raise RowError(f"as TOML: {error}") from error


def _table(text: str) -> Rows:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    above, separator = _find_header(text)
    lines = io.StringIO(text).readlines()[above:]
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        header = list(map(field_name, next(rows)))
        line = above + rows.line_num + 1
        for row in rows:
            is_heading = list(map(field_name, row)) == header or _RULE.fullmatch("|".join(row))
            if not is_heading and (fields := _fields(header, row)):
                yield f"line {line}", fields
            line = above + rows.line_num + 1
    except csv.Error as error:
        remedy = "Put each quoted cell wholly in quotes, and double those within it"
        raise RowError(f"line {line}: {error}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise RowError(f"line {line}: {error}") from error


def _find_header(text: str) -> tuple[int, str]:
    """Return the number of lines above the header, and the separator of its cells."""
    for above, line in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]):
        for separator in ",;\t|":
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            is_graded = any(_has_field(names, x) for x in ("answer", "check", "environment"))
            if is_graded and _has_field(names, "prompt"):
                return above, separator
    cause = "The table has no header with a prompt, and an answer or a check"
    raise RowError(f"line 1: {cause}. Name its columns, as in id,prompt,answer")


def _fields(header: list[str], row: list[str]) -> dict[str, Any]:
    if any(map(str.strip, row[len(header) :])):
        raise ValueError("It has more cells than the header. Quote a cell that has a separator")
    cells = zip(header, map(str.strip, row), strict=False)
    fields = once([(name, cell) for name, cell in cells if name and cell])
    for name in fields.keys() & _STRUCTURED:
        try:
            fields[name] = _DECODER.decode(fields[name])
        except json.JSONDecodeError as error:
            raise ValueError(f"Its {name} are not JSON: {error.msg}. Write them as that") from error
    return fields


_READERS: dict[str, Callable[[str], Rows]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), _table),
    **dict.fromkeys((".yaml", ".yml"), _yaml),
    ".toml": _toml,
}
