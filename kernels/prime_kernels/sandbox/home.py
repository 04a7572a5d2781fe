"""A sandbox hides the home folder. This module lists what tools need of it, or in its place."""

import os
import re
import sys
from pathlib import Path

_TOOLS = [".rustup", ".pyenv", ".nvm", ".rbenv", ".asdf", ".volta", ".sdkman/candidates"]
_TOOLS += [f".local/share/{name}" for name in ("uv/python", "uv/tools", "pipx", "mise", "fnm")]
_TOOLS += [".local/pipx", ".config/git/ignore", ".config/git/attributes"]
_BESIDE_PROGRAMS = ["lib", "lib64", "libexec", "include", "pyvenv.cfg"]
_INDEX_SETTINGS = [".config/pip/pip.conf", ".pip/pip.conf", ".config/uv/uv.toml", ".npmrc"]
_CREDENTIAL = re.compile(rb"://[^/\s]*@|token|passw|_auth|key", re.I)
_CACHES = {
    "XDG_CACHE_HOME": "cache",
    "XDG_DATA_HOME": "data",
    "XDG_STATE_HOME": "state",
    "PIP_CACHE_DIR": "pip",
    "UV_CACHE_DIR": "uv",
    "HF_HOME": "huggingface",
    "MPLCONFIGDIR": "matplotlib",
    "npm_config_cache": "npm",
    "YARN_CACHE_FOLDER": "yarn",
    "BUN_INSTALL_CACHE_DIR": "bun",
    "CARGO_HOME": "cargo",
    "GOPATH": "go",
    "GOCACHE": "go-build",
    "GRADLE_USER_HOME": "gradle",
}
# What tools fetch or build again. The rest holds installed programs, Pythons and their data.
DOWNLOADS = ["cache", "pip", "uv", "npm", "yarn", "bun", "maven", "gradle/caches", "go-build"]
DOWNLOADS += ["go/pkg", "cargo/registry", "cargo/git", "huggingface/hub", "huggingface/xet"]


def tools() -> list[Path]:
    """Return the paths in the home folder that cells may read.

    They are the programs on PATH with their libraries, and the settings of package indexes that
    need no password.
    """
    home = Path.home().resolve()
    found = [*(home / name for name in _TOOLS), browsers()]
    for folder in map(Path, os.get_exec_path()):
        if folder.name in ("bin", "sbin", "shims") and folder.is_relative_to(home):
            found.append(folder)
            if folder.parent != home:
                found += [folder.with_name(name) for name in _BESIDE_PROGRAMS]
    for file in (home / name for name in _INDEX_SETTINGS):
        if (
            os.access(file, os.R_OK)
            and file.is_file()
            and not _CREDENTIAL.search(file.read_bytes())
        ):
            found.append(file)
    return [path for path in found if path.resolve() == path]


def browsers() -> Path:
    """Return Playwright's browser folder, which it would else seek in the sandbox's cache."""
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or usual).expanduser().resolve()
    return Path(os.environ.get("PLAYWRIGHT_BROWSERS_PATH") or cache / "ms-playwright")


def cache_variables(folder: Path) -> dict[str, str]:
    """Return the variables that make package managers keep their caches below a folder."""
    variables = {name: str(folder / place) for name, place in _CACHES.items()}
    return variables | {"MAVEN_ARGS": f"-Dmaven.repo.local={folder / 'maven'}"}
