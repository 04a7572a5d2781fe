"""The sites of a session's kernels: this machine, and the user's remote ones."""

import os
from collections.abc import Callable
from pathlib import Path

from prime.core.errors import PrimeError, UsageError
from prime.core.events import Mode
from prime.core.settings import Settings
from prime_kernels.errors import KernelError
from prime_kernels.launcher import Launcher
from prime_kernels.providers import KernelProvider, LocalProvider
from prime_kernels.remote.provider import RemoteAddress, RemoteProvider, RemoteRules


def remote_workspace(settings: Settings, name: str) -> Path:
    if name not in settings.remotes:
        known = f"Use {', '.join(settings.remotes)}." if settings.remotes else ""
        raise UsageError(f"There is no remote {name!r}. {known or 'Add it to `remotes` first.'}")
    return Path(settings.remotes[name].workspace)


class KernelProviders:
    def __init__(
        self, session: str, settings: Settings, launcher: Launcher, tell: Callable[[str], None]
    ) -> None:
        self._session, self._settings, self._tell = session, settings, tell
        self._local, self._remotes = LocalProvider(launcher), dict[str, RemoteProvider]()

    def provider(self, name: str | None) -> KernelProvider:
        if name and name not in self._remotes:
            remote_workspace(self._settings, name)
            remote = self._settings.remotes[name]
            if remote.token_env and not os.environ.get(remote.token_env):
                raise UsageError(
                    f"The token of the remote {name} is missing. Set {remote.token_env}."
                )
            token = os.environ.get(remote.token_env or "", "").strip()
            place = RemoteAddress(name, remote.url, token, remote.kernel, remote.workspace)
            self._remotes[name] = RemoteProvider(
                place, self._session, self._rules(name), self._tell
            )
        return self._remotes[name] if name else self._local

    def confine(self, mode: Mode, *, network_granted: bool) -> None:
        self._mode, self._network_granted = mode, network_granted
        for name, provider in self._remotes.items():
            provider.rules = self._rules(name)

    async def piece(self, path: str, offset: int) -> str:
        """Of a value on its way between machines. The host never reads it as more than bytes."""
        sites: list[KernelProvider] = [
            self._local,
            *sorted(self._remotes.values(), key=lambda x: not x.is_up),
        ]
        why = "That value is no longer on any machine of this session."
        for provider in sites:
            try:
                if (found := await provider.piece(path, offset)) is not None:
                    return found
            except KernelError as error:
                why = str(error)
        raise PrimeError(why)

    async def dismiss(self) -> None:
        for provider in self._remotes.values():
            await provider.dismiss()

    async def close(self) -> None:
        for provider in self._remotes.values():
            await provider.close()

    def _rules(self, name: str) -> RemoteRules:
        settings, own, plans = self._settings, self._settings.remotes[name], self._mode == "plan"
        caps = settings.max_memory, settings.max_processes
        return RemoteRules(
            settings.sandbox != "off" or plans,
            settings.sandbox != "strict" or self._network_granted,
            plans,
            *caps,
            settings.hide,
            own.allow_read,
            own.allow_write,
            own.env,
        )
