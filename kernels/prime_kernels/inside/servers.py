"""This module is the `mcp` helper, which offers the tools of the user's servers as functions.

The host talks to the servers.
"""

from __future__ import annotations

import base64
import inspect
import json
import keyword
import mimetypes
import re
import tempfile
import unicodedata
from collections.abc import Callable
from typing import Any

from prime_kernels.inside import host, pictures
from prime_kernels.inside.library import Text

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
_TYPES |= {"array": list, "object": dict}
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp")
_DEEPEST = 8  # of schemas within schemas, which can refer to themselves


class Answer(dict):  # type: ignore[type-arg]
    """A tool's JSON. `.text` is what the server said beside it."""

    text = ""


class Servers:
    """`mcp.SERVER` lists a server's tools, and `help(mcp.SERVER.tool)` explains one.

    A tool returns JSON as Python values, and else text. It raises if it fails.
    """

    def __getattr__(self, name: str) -> Server:
        return self[_unless_probed(name)]

    def __getitem__(self, name: str) -> Server:
        return Server(_chosen(name, host.call("mcp_servers"), "MCP server"))

    def __dir__(self) -> list[str]:
        return [_identifier(name) for name in host.call("mcp_servers")]

    def __repr__(self) -> str:
        return f"<MCP servers: {', '.join(dir(self))}>"


class Server:
    """An MCP server has its tools as attributes. Print it to list them."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self[_unless_probed(name)]

    def __getitem__(self, name: str) -> Callable[..., Any]:
        tools = self._tools(fresh=_identifier(name) not in dir(self))
        return _function(self._name, tools[_chosen(name, list(tools), "tool")])

    def __dir__(self) -> list[str]:
        return [_identifier(name) for name in self._tools()]

    def __str__(self) -> str:
        functions = [_function(self._name, tool) for tool in self._tools(fresh=True).values()]
        listing = "\n".join(map(_summary, functions)) or "[no tools]"
        return f"{listing}\n\n{host.wait_for('mcp_about', self._name)}".strip()

    def _ipython_display_(self) -> None:
        print(self)  # and not as its repr, which a listing of variables may ask for

    def __repr__(self) -> str:
        return f"<MCP server {self._name}: print it for its tools>"

    def _tools(self, *, fresh: bool = False) -> dict[str, Any]:
        return {tool["name"]: tool for tool in host.wait_for("mcp_tools", self._name, fresh)}


def _identifier(name: str) -> str:
    """Return a server's, tool's or field's name as a valid Python identifier."""
    letters = unicodedata.normalize("NFKC", name)  # as Python reads a name
    plain = "".join(each if f"_{each}".isidentifier() else "_" for each in letters)
    if keyword.iskeyword(plain):
        return f"{plain}_"
    return plain if plain.isidentifier() else f"_{plain}"


def _unless_probed(name: str) -> str:
    """Return an attribute's name, or raise AttributeError if it is a private one."""
    if name.startswith("_") and not name[1:2].isdigit():  # pickle and IPython probe for these
        raise AttributeError(name)
    return name


def _chosen(name: str, names: list[str], kind: str) -> str:
    """Return the one of `names` that is `name`, or whose identifier is."""
    if name in names:
        return name
    if found := [each for each in names if _identifier(each) == name]:
        return found[0]
    raise AttributeError(f"There is no {kind} {name}. Use {', '.join(map(_identifier, names))}.")


def _function(server: str, tool: dict[str, Any]) -> Callable[..., Any]:
    """Build a function that calls a tool, with a signature and a docstring from its schema."""
    schema = tool["schema"]
    fields, required, is_open = _arguments(schema, schema, _DEEPEST)
    names: dict[str, str] = {}  # the server's name for each Python parameter
    for name in sorted(fields, key=lambda each: each not in required):
        python_name = _identifier(name)
        while python_name in (*names, "_more") or (python_name != name and python_name in fields):
            python_name += "_"
        names[python_name] = name
    python_names = {name: python_name for python_name, name in names.items()}
    parameters = [
        _parameter(python_name, fields[name], required=name in required)
        for python_name, name in names.items()
    ]
    if is_open or (not fields and schema.get("additionalProperties") is not False):
        parameters.append(inspect.Parameter("_more", inspect.Parameter.VAR_KEYWORD))
    signature = inspect.Signature(parameters)

    def call(*given: Any, **named: Any) -> Any:
        keywords = {python_names.get(key, key): value for key, value in named.items()}
        try:
            values = signature.bind(*given, **keywords).arguments
        except TypeError as error:
            raise host.HelperError(f"{error}. It takes {signature}.") from None
        more = values.pop("_more", {})
        # None leaves an argument out, unless it may be null.
        for python_name, value in values.items():
            nullable = re.search('"null"|"nullable": true', json.dumps(fields[names[python_name]]))
            if value is not None or nullable:
                more[names[python_name]] = value
        arguments = json.loads(json.dumps(more, default=_plain))
        return _received(host.call("mcp_call", server, tool["name"], arguments))

    details = [_described(python_name, fields[name]) for python_name, name in names.items()]
    keys = [key for key in ("anyOf", "oneOf", "$defs", "definitions") if key in schema]
    details += [f"{key}: {json.dumps(schema[key])}" for key in keys]
    call.__name__ = _identifier(tool["name"])
    call.__qualname__ = call.__name__
    call.__doc__ = "\n".join([inspect.cleandoc(tool["description"]), "", *filter(None, details)])
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


def _arguments(schema: Any, root: Any, depth: int) -> tuple[dict[str, Any], set[str], bool]:
    """Return a schema's fields, those that every call needs, and whether it takes others too."""
    if not (isinstance(schema, dict) and depth):
        return {}, set(), True
    fields = dict(_of_type(schema.get("properties"), dict))
    required = {each for each in _of_type(schema.get("required"), list) if isinstance(each, str)}
    is_open = schema.get("additionalProperties", False) is not False
    is_open |= not {"patternProperties", "if", "dependentSchemas"}.isdisjoint(schema)
    referred = [_referred(root, str(schema["$ref"]))] if "$ref" in schema else []
    groups = [[each] for each in (*referred, *_of_type(schema.get("allOf"), list))]
    groups += [_of_type(schema.get(key), list) for key in ("anyOf", "oneOf")]
    for alternatives in filter(None, groups):
        found = [_arguments(each, root, depth - 1) for each in alternatives]
        required |= set.intersection(*(needed for _, needed, _ in found))
        for more, _, takes_others in found:
            for name, field in more.items():
                known = fields.get(name) or field
                fields[name] = {"anyOf": [known, field]} if field and field != known else known
            is_open |= takes_others
    return fields | {name: {} for name in sorted(required - fields.keys())}, required, is_open


def _referred(root: Any, pointer: str) -> Any:
    """Return the part of a schema that a `$ref` points to."""
    for key in pointer.split("/")[1:]:
        root = _of_type(root, dict).get(key)
    return root


def _of_type(value: Any, kind: type) -> Any:
    """Return the value if it has that type, and else an empty value of the type."""
    return value if isinstance(value, kind) else kind()


def _received(answer: dict[str, Any]) -> Any:
    """Return a tool's value, and show all else that came with it."""
    value = answer["value"]
    text = answer["text"]
    if answer["masked"]:
        print("[A key in this answer was replaced by [secret]. Do not write that back.]")
    for file in answer["files"]:
        is_picture = file["kind"] in _PICTURES
        print(pictures.displayed({"image/png": file["content"]}) if is_picture else _saved(file))
    if text and isinstance(value, dict):
        value = Answer(value)
        value.text = text
        print("[The answer's .text:]")
    if text:
        print(text)
    return Text(value) if isinstance(value, str) else value


def _saved(file: dict[str, str]) -> str:
    """Save a file from a tool's answer, and return a note of where it is."""
    about = " ".join(filter(None, [file["kind"], file["name"]])) or "Bytes"
    try:
        content = base64.b64decode(file["content"])
    except ValueError as error:
        return f"[{about} is left out, as it is not base64: {error}]"
    suffix = mimetypes.guess_extension(file["kind"].partition(";")[0]) or ""
    with tempfile.NamedTemporaryFile(prefix="mcp-", suffix=suffix, delete=False) as saved:
        saved.write(content)
    return f"[{about} is saved as {saved.name}]"


def _plain(value: Any) -> Any:
    """Convert a value that JSON cannot encode to one that it can."""
    if hasattr(value, "tolist"):  # NumPy's and pandas'
        return value.tolist()
    return list(value) if isinstance(value, (set, range)) else str(value)


def _parameter(name: str, field: Any, *, required: bool) -> inspect.Parameter:
    field = field if isinstance(field, dict) else {}
    empty = inspect.Parameter.empty
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=empty if required else field.get("default"),
        annotation=_TYPES.get(str(field.get("type")), empty),
    )


def _described(name: str, field: Any) -> str:
    """Return a line about a field with what the signature cannot show, or "" if there is none."""
    field = dict(field) if isinstance(field, dict) else {}
    about = field.pop("description", "")
    rest = {key: value for key, value in field.items() if key not in ("type", "title", "default")}
    return f"{name}: {about} {json.dumps(rest) if rest else ''}".rstrip() if about or rest else ""


def _summary(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name if each.default is each.empty else f"{each.name}=" for each in parameters]
    about = (function.__doc__ or "").partition("\n")[0][:100]
    return f"{function.__name__}({', '.join(n for n in names if n != '_more')}) {about}".rstrip()
