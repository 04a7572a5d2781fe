"""A session's kernels run on this machine, or on the user's remote ones."""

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
    """Return the workspace folder on the named remote. Raise if there is no such remote."""
    if name not in settings.remotes:
        known = f"Use {', '.join(settings.remotes)}." if settings.remotes else ""
        raise UsageError(f"There is no remote {name!r}. {known or 'Add it to `remotes` first.'}")
    return Path(settings.remotes[name].workspace)


class KernelProviders:
    """This class holds a session's local kernel provider, and one for each remote in use."""

    def __init__(
        self, session: str, settings: Settings, launcher: Launcher, announce: Callable[[str], None]
    ) -> None:
        self._session = session
        self._settings = settings
        self._announce = announce
        self._local = LocalProvider(launcher)
        self._remotes: dict[str, RemoteProvider] = {}

    def provider(self, name: str | None) -> KernelProvider:
        """Return the provider of the named remote, or the local one for None."""
        if name and name not in self._remotes:
            remote_workspace(self._settings, name)
            remote = self._settings.remotes[name]
            if remote.token_env and not os.environ.get(remote.token_env):
                raise UsageError(
                    f"The token of the remote {name} is missing. Set {remote.token_env}."
                )
            token = os.environ.get(remote.token_env or "", "").strip()
            address = RemoteAddress(name, remote.url, token, remote.kernel, remote.workspace)
            self._remotes[name] = RemoteProvider(
                address, self._session, self._rules(name), self._announce
            )
        return self._remotes[name] if name else self._local

    def confine(self, mode: Mode, *, network_granted: bool) -> None:
        """Bring each remote's sandbox rules into line with the mode and the network grant."""
        self._mode = mode
        self._network_granted = network_granted
        for name, provider in self._remotes.items():
            provider.rules = self._rules(name)

    async def piece(self, path: str, offset: int) -> str:
        """Return a piece of a value that moves between machines, from the one that has it.

        The host treats it as opaque bytes, and never loads it.
        """
        providers: list[KernelProvider] = [
            self._local,
            *sorted(self._remotes.values(), key=lambda remote: not remote.is_up),
        ]
        why = "That value is no longer on any machine of this session."
        for provider in providers:
            try:
                if (found := await provider.piece(path, offset)) is not None:
                    return found
            except KernelError as error:
                why = str(error)
        raise PrimeError(why)

    async def dismiss(self) -> None:
        """End the remote processes that were started under earlier sandbox rules."""
        for provider in self._remotes.values():
            await provider.dismiss()

    async def close(self) -> None:
        for provider in self._remotes.values():
            await provider.close()

    def _rules(self, name: str) -> RemoteRules:
        settings = self._settings
        remote = settings.remotes[name]
        is_plan_mode = self._mode == "plan"
        return RemoteRules(
            confined=settings.sandbox != "off" or is_plan_mode,
            network=settings.sandbox != "strict" or self._network_granted,
            read_only=is_plan_mode,
            memory=settings.max_memory,
            processes=settings.max_processes,
            hidden=settings.hide,
            readable=remote.allow_read,
            writable=remote.allow_write,
            passed=remote.env,
        )
