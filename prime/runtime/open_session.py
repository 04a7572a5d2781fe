"""What a session is given when it opens: instructions, tools, and cautions for its user."""

from collections.abc import Callable, Iterator
from pathlib import Path

from prime.agent.instructions import find_instructions, own_instructions, personal_instructions
from prime.core.home import Home
from prime.core.masking import Secrets
from prime.core.settings import Settings
from prime.library.project_files import approved_content
from prime.library.wording import headline
from prime.sessions.approvals import QUARANTINE
from prime.store.store import Store
from prime.tools.extension import ToolsExtension
from prime.tools.mcp_servers import McpCatalogue, find_servers
from prime.tools.services import ServiceCalls
from prime.variants.archive import Archive
from prime_archive.variant import Variant


def instructions(
    store: Store,
    workspace: Path,
    settings: Settings,
    complain: Callable[[str], None],
    *,
    personal: bool,
) -> dict[Path, str]:
    def vet(file: Path, content: bytes) -> bytes | None:
        return approved_content(store.changes, file, content, complain)

    if settings.audience:
        return own_instructions(workspace, vet, complain)
    home = Home.find()
    hidden = [home.config, home.data, *(workspace / Path(x).expanduser() for x in settings.hide)]
    own = personal_instructions(complain, vet) if personal else {}
    return own | find_instructions(workspace, vet, complain, [each.resolve() for each in hidden])


def tools(
    home: Home, store: Store, workspace: Path, settings: Settings, session: str, secrets: Secrets
) -> ToolsExtension:
    servers = find_servers(home, home.config if settings.audience else workspace)
    if settings.audience:  # they run outside the sandbox, as the operator
        named = servers.servers.items()
        servers = McpCatalogue(
            {k: v for k, v in named if k in settings.allow_mcp and not v.project}
        )
    return ToolsExtension(
        home, settings, servers, ServiceCalls(home, store, settings, session, secrets)
    )


def cautions(
    archive: Archive, session: str, variant: Variant, settings: Settings, quarantined: bool
) -> Iterator[str]:
    store = archive.store
    if quarantined:
        yield QUARANTINE
    if settings.audience:
        workspace = Path(store.find(session).workspace)
        if workspace.name == session and not workspace.is_relative_to(archive.home.data):
            yield "This worker's home is not the server's, so variables and skills are missing."
        return  # the rest is for whoever can roll back
    starts = [each.created for each in store.latest(limit=2) if each.id != session]
    for change in store.changes.latest(1, since=max(starts, default=0), action="promote"):
        fresh = not store.read(session, "replied", limit=1)
        if fresh and (change.origin, change.by) == (variant.id, "learning"):
            yield f"{headline(change)} To go back: prime archive rollback"
    for promotion in archive.promotions.all()[-1:]:
        if promotion.variant == variant.id and (why := promotion.staleness(settings.model)):
            yield f"The evidence for the variant {variant.name} is stale: {why}."
