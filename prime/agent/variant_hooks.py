"""Call a variant's hooks from the host. Their code runs only in the agent's kernel."""

import ast
import asyncio
from collections.abc import Callable
from typing import Any

from prime.core.events import Crashed
from prime.core.text import clip
from prime_kernels.errors import CallFailed
from prime_kernels.providers import AnyKernel

ARGUMENTS = {"observe": 2, "check": 2, "summarise": 2, "strategy": 1}  # how many each hook takes
_ERROR_CHARACTERS = 2000


def helpers_of(code: str) -> list[str]:
    """List the helpers in a variant's code, each as its signature and its summary line.

    The code is parsed, and not run.
    """
    return [
        f"- `{node.name}({ast.unparse(node.args)})` {_first_line(node)}".strip()
        for node in ast.parse(code).body
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        if node.name not in ARGUMENTS and not node.name.startswith("_")
    ]


def _first_line(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    return (ast.get_docstring(function) or "").partition("\n")[0]


class VariantHooks:
    """This class loads a variant's hooks into a kernel and calls them, until one crashes."""

    def __init__(
        self, kernel: AnyKernel, code: str, timeout: float, on_crash: Callable[[Crashed], None]
    ) -> None:
        self._kernel = kernel
        self._code = code
        self._timeout = timeout
        self._on_crash = on_crash
        self._defined: list[str] = []

    async def load(self) -> None:
        """Load the code if the kernel is new. Call this before anything else runs there."""
        if self._code and not self._kernel.started:
            self._defined = await self._call("import", "load_code", self._code, [*ARGUMENTS]) or []

    async def has(self, hook: str) -> bool:
        """Return whether the variant defines a hook."""
        await self.load()
        return hook in self._defined

    async def call(self, hook: str, *arguments: object) -> str | None:
        """Return a hook's text, or None if it is not defined, returns nothing, or crashes."""
        if not await self.has(hook):
            return None
        result: str | None = await self._call(hook, "call_hook", hook, *arguments)
        return result

    def crash(self, hook: str, error: str) -> None:
        """Report a hook's crash, and turn all the hooks off."""
        self._code = ""
        self._defined = []
        self._on_crash(Crashed(hook, clip(error.strip(), _ERROR_CHARACTERS)))

    async def _call(self, hook: str, *call: Any) -> Any:
        try:
            answer = await self._kernel.call(*call, timeout=self._timeout)
        except CallFailed as error:
            self._kernel.close()
            answer = {"error": str(error)}
        except asyncio.CancelledError:
            self._kernel.close()  # the hook would hold up the next cell
            raise
        if "error" in answer:
            self.crash(hook, answer["error"])
        return answer.get("value")
