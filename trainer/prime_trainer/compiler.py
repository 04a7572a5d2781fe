"""This check has a module of its own, so that it can be made without importing torch."""

import os
import shutil


def has_compiler() -> bool:
    """Return whether there is a C compiler, which Triton needs for each new kernel."""
    return bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
