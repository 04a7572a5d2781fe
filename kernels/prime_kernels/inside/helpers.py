"""The names that every cell has. They are builtins, so `%reset` and `del` cannot remove them."""

from __future__ import annotations

import builtins
from typing import Any, NoReturn

from prime_kernels.inside import host
from prime_kernels.inside.files import edit, grep, read
from prime_kernels.inside.jobs import background


class Done(BaseException):
    """Stops the cell at `done`. Not an Exception, so that `except Exception` lets it through."""

    def _render_traceback_(self) -> list[str]:
        return []


def done(value: object = "") -> NoReturn:
    """End the turn, with str(value) as the answer. The rest of the cell does not run."""
    host.call("done", str(value).encode(errors="backslashreplace").decode())
    raise Done


HELPERS = {helper.__name__: helper for helper in (done, edit, read, grep, background)}


def install(shell: Any) -> None:
    vars(builtins).update(HELPERS)
    hidden: set[str] = set()

    def point_out_hidden_helpers(_result: object) -> None:
        now = {
            name for name, value in HELPERS.items() if shell.user_ns.get(name, value) is not value
        }
        for name in sorted(now - hidden):
            print(f"[Your `{name}` hides the helper of that name. `del {name}` brings it back.]")
        hidden.clear()
        hidden.update(now)

    shell.events.register("post_run_cell", point_out_hidden_helpers)
