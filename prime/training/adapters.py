"""A new adapter is served so that it can be tested, and old ones are removed."""

import contextlib
import dataclasses
import shutil
from collections.abc import AsyncIterator

from msgspec.structs import replace

from prime.core.adapters import GGUF, adapter_for
from prime.core.errors import PrimeError
from prime.models.adapter_servers import LlamaCpp
from prime.models.base import Outage
from prime.models.model import Model
from prime.training.context import TrainingContext
from prime.training.runs import latest_runs
from prime.training.subprocesses import llama_server, run_trainer

_KEPT = 3  # adapters that were never promoted


@contextlib.asynccontextmanager
async def serving(context: TrainingContext, adapter: str) -> AsyncIterator[None]:
    """Do what the model's server needs to take an adapter: merge it, or start a second server."""
    server = context.server
    folder = context.runner.runtime.home.adapter_folder(adapter)
    merged = folder / GGUF
    if server.merges and server.gguf and not merged.exists():
        context.runner.notify(f"Merging it into a GGUF file for {server.title}.")
        weights = context.checkpoint.folder
        await run_trainer(context.log_file, "merge", weights, folder, server.gguf, merged)
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(server, LlamaCpp):
            second = llama_server(
                merged, context.runner.model.profile.window or 0, context.log_file
            )
            context.backend.adapter_urls[adapter] = await stack.enter_async_context(second)
        yield


async def why_unservable(context: TrainingContext, adapter: str) -> str | None:
    """Try to load an adapter. A session would silently do without it, and so test nothing."""
    runner = context.runner
    address = await runner.models.address(None)
    url = context.backend.adapter_urls.get(adapter, address.url)
    settings = replace(runner.settings, adapter=None)
    model = Model(dataclasses.replace(address, url=url), settings, runner.runtime.home)
    try:
        await model.connect(lambda _: None)
        await model.adopt(adapter)
    except Outage:
        raise
    except PrimeError as error:
        return f"Refused, as it cannot be served: {error}"
    finally:
        await model.close()
    return None


async def discard(context: TrainingContext, key: str | None) -> None:
    """Unload an adapter from the server, and delete its files."""
    home = context.runner.runtime.home
    if adapter := adapter_for(home, key, context.runner.model.name):
        await context.server.forget(adapter)
        shutil.rmtree(home.adapter_folder(adapter.id))


async def discard_old(context: TrainingContext) -> None:
    """Remove all but the latest few adapters, and those that were ever promoted.

    A rollback, or its undo, may need one of those.
    """
    runtime = context.runner.runtime
    promotions = runtime.store.changes.latest(action="promote")
    promoted = {runtime.archive.find(each.origin).settings.get("adapter") for each in promotions}
    ended = [run for run in latest_runs(runtime.store) if run.stage == "ended" and run.adapter]
    own = [run for run in ended if run.model == context.runner.model.name]
    for run in [run for run in own if run.adapter not in promoted][_KEPT:]:
        await discard(context, run.adapter)
        run.adapter = None
        run.advice = "Its weights have been removed, to make room."
        run.save(runtime.store)
