"""A variant's files as people write them: checked, and cut down to what differs from the root's."""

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
SETTABLE = ["model", "temperature", "max_reply_tokens", "reasoning_effort", "cell_format", "prompt"]
SETTABLE += ["context_ceiling", "check_attempts", "max_depth", "max_parallel", "recall_tokens"]
SETTABLE += ["show_skills", "demonstrations", "adapter", "absorbed"]
_ROLE = re.compile(rf"{ROLES}\w[\w-]{{0,63}}\.md")


class _Example(msgspec.Struct, forbid_unknown_fields=True):
    task: str
    code: str


class _Examples(msgspec.Struct, forbid_unknown_fields=True):
    example: list[_Example] = []


def whole(variant: Variant) -> dict[str, str]:
    """Tables are stored as bare values, and shown within the root's file and its comments."""
    files = root_files() | variant.files
    for name in variant.files.keys() & {NOTES, SETTINGS}:
        import tomlkit

        table = tomlkit.parse(root_files()[name])
        table.update(tomllib.loads(variant.files[name]))
        files[name] = table.as_string()
    return files


def differences(files: Mapping[str, str]) -> dict[str, str]:
    """An empty file stands for the root's."""
    check_size(files)
    found = {}
    for name, written in files.items():
        check_name(name)
        text = re.sub("\r\n?", "\n", written.removeprefix("\ufeff")).rstrip() + "\n"
        try:
            text.encode()
            if text.strip() and text != root_files().get(name) and (kept := _kept(name, text)):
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
    """Hidden files and Python's caches are passed over."""
    paths = [path for pattern in ("[!.]*", f"{ROLES}[!.]*") for path in folder.glob(pattern)]
    names = {str(path.relative_to(folder)): path for path in sorted(paths) if path.is_file()}
    for name in names:
        check_name(name)
    return {name: read_text(path) for name, path in names.items()}


def diff(old: Variant, new: Variant) -> list[str]:
    before, after, lines = whole(old), whole(new), []
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            first, second = (each.get(name, "").splitlines() for each in (before, after))
            lines += [f"± {name}", *list(difflib.unified_diff(first, second, lineterm=""))[2:]]
    return lines


def _kept(name: str, text: str) -> str:
    import tomlkit

    if name == CODE:
        return text if _does_something(text) else ""
    if name == SETTINGS:
        settings = checked(tomllib.loads(text), name)
        if barred := sorted(settings.keys() - {*SETTABLE}):
            raise ValueError(f"it sets {barred[0]}, and may set only {', '.join(SETTABLE)}")
        return tomlkit.dumps(settings, sort_keys=True)
    if name == NOTES:
        own, shipped = tomllib.loads(text), tomllib.loads(root_files()[NOTES])
        for key, note in own.items():
            if key not in shipped or not isinstance(note, str):
                raise ValueError(f"{key} is not one of the root's notes, with a text in quotes")
        return tomlkit.dumps({k: v for k, v in own.items() if v != shipped[k]}, sort_keys=True)
    if name.endswith(".toml"):
        msgspec.convert(tomllib.loads(text), _Examples)
    return text


def _does_something(code: str) -> bool:
    module = ast.parse(code, CODE)
    for node in module.body:
        if getattr(node, "name", "") == "summarize":  # it would pass for a helper, and never run
            raise ValueError("the hook summarize is spelled summarise")
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in ARGUMENTS:
            given, count = node.args, ARGUMENTS[node.name]
            named = len(given.posonlyargs + given.args)
            fits = named - len(given.defaults) <= count and (given.vararg or count <= named)
            if not fits or isinstance(node, ast.AsyncFunctionDef):
                raise ValueError(
                    f"{node.name} is a hook, so it is a plain def with {count} arguments"
                )
    return len(module.body) > (ast.get_docstring(module) is not None)
