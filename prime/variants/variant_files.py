"""Check a variant's files as people write them, and cut them down to what differs from the root."""

import ast
import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from prime.agent.prompts import root_files
from prime.agent.variant_hooks import ARGUMENTS
from prime.core.errors import UsageError
from prime.core.settings import checked
from prime_archive.variant import CODE, NOTES, ROLES, SETTINGS, Variant
from prime_text import TextError, decode, read_bytes

MAX_BYTES = 1024**2
# None of these widens the sandbox, raises a limit on spending, or sends a key elsewhere.
SETTABLE = [
    "model",
    "temperature",
    "max_reply_tokens",
    "reasoning_effort",
    "cell_format",
    "prompt",
    "context_ceiling",
    "check_attempts",
    "max_depth",
    "max_parallel",
    "recall_tokens",
    "show_skills",
    "demonstrations",
    "adapter",
    "absorbed",
]
_ROLE = re.compile(rf"{ROLES}\w[\w-]{{0,63}}\.md")


class _Example(msgspec.Struct, forbid_unknown_fields=True):
    task: str
    code: str


class _Examples(msgspec.Struct, forbid_unknown_fields=True):
    example: list[_Example] = []


def all_files(variant: Variant) -> dict[str, str]:
    """Return all of a variant's files, including those that it takes from the root.

    Notes and settings are stored as bare values, and shown within the root's file and its comments.
    """
    files = root_files() | variant.files
    for name in variant.files.keys() & {NOTES, SETTINGS}:
        import tomlkit

        table = tomlkit.parse(root_files()[name])
        table.update(tomllib.loads(variant.files[name]))
        files[name] = table.as_string()
    return files


def differences(files: Mapping[str, str]) -> dict[str, str]:
    """Check the files, and return what differs from the root's. An empty file means the root's."""
    check_size(files)
    found = {}
    for name, written in files.items():
        check_name(name)
        text = re.sub("\r\n?", "\n", written.removeprefix("\ufeff")).rstrip() + "\n"
        try:
            text.encode()
            if (
                text.strip()
                and text != root_files().get(name)
                and (kept := _text_to_store(name, text))
            ):
                found[name] = kept
        except (ValueError, SyntaxError, RecursionError, msgspec.ValidationError) as error:
            raise UsageError(f"The variant's {name} cannot be used: {error}. Mend it.") from error
    return found


def check_size(files: Mapping[str, str]) -> None:
    if sum(len(text.encode(errors="replace")) for text in files.values()) > MAX_BYTES:
        raise UsageError(f"A variant's files have at most {MAX_BYTES >> 20} MiB. Shorten them.")


def check_name(name: str) -> None:
    if name not in root_files() and not _ROLE.fullmatch(name):
        known = ", ".join([*root_files(), f"{ROLES}NAME.md"])
        raise UsageError(f"A variant has no file {name!r}. Use {known}.")


def read_text(path: Path) -> str:
    try:
        return decode(read_bytes(path, MAX_BYTES))
    except TextError as error:
        raise UsageError(f"{path} {error}.") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error


def read_folder(folder: Path) -> dict[str, str]:
    """Return a folder's variant files by name, skipping hidden files and Python's caches."""
    paths = [path for pattern in ("[!.]*", f"{ROLES}[!.]*") for path in folder.glob(pattern)]
    names = {str(path.relative_to(folder)): path for path in sorted(paths) if path.is_file()}
    for name in names:
        check_name(name)
    return {name: read_text(path) for name, path in names.items()}


def diff(old: Variant, new: Variant) -> list[str]:
    """Return the lines of a unified diff, with a heading for each file that differs."""
    before = all_files(old)
    after = all_files(new)
    lines = []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            old_lines = before.get(name, "").splitlines()
            new_lines = after.get(name, "").splitlines()
            changes = list(difflib.unified_diff(old_lines, new_lines, lineterm=""))
            lines += [f"± {name}", *changes[2:]]  # without difflib's two lines of heading
    return lines


def _text_to_store(name: str, text: str) -> str:
    """Validate one file, and return the text to store, which is empty if there is none."""
    import tomlkit

    if name == CODE:
        return text if _has_statements(text) else ""
    if name == SETTINGS:
        settings = checked(tomllib.loads(text), name)
        if barred := sorted(settings.keys() - {*SETTABLE}):
            raise ValueError(f"it sets {barred[0]}, and may set only {', '.join(SETTABLE)}")
        return tomlkit.dumps(settings, sort_keys=True)
    if name == NOTES:
        own = tomllib.loads(text)
        shipped = tomllib.loads(root_files()[NOTES])
        for key, note in own.items():
            if key not in shipped or not isinstance(note, str):
                raise ValueError(f"{key} is not one of the root's notes, with a text in quotes")
        return tomlkit.dumps({k: v for k, v in own.items() if v != shipped[k]}, sort_keys=True)
    if name.endswith(".toml"):
        msgspec.convert(tomllib.loads(text), _Examples)
    return text


def _has_statements(code: str) -> bool:
    """Say whether the code has more than a docstring. Raise if a hook is wrongly defined."""
    module = ast.parse(code, CODE)
    for node in module.body:
        if getattr(node, "name", "") == "summarize":  # it would pass for a helper, and never run
            raise ValueError("the hook summarize is spelled summarise")
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in ARGUMENTS:
            parameters = node.args
            count = ARGUMENTS[node.name]
            named = len(parameters.posonlyargs + parameters.args)
            fits = named - len(parameters.defaults) <= count and (
                parameters.vararg or count <= named
            )
            if not fits or isinstance(node, ast.AsyncFunctionDef):
                raise ValueError(
                    f"{node.name} is a hook, so it is a plain def with {count} arguments"
                )
    statements = module.body if ast.get_docstring(module) is None else module.body[1:]
    return bool(statements)
