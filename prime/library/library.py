"""The skills, memories, prompt notes and roles that one workspace sees."""

import functools
import os
from collections.abc import Callable
from pathlib import Path

from prime.core.audiences import EVERYONE
from prime.core.errors import Missing
from prime.core.home import Home
from prime.core.library_folders import find_folders
from prime.core.masking import Secrets
from prime.core.settings import Settings
from prime.library.project_files import approved_content
from prime.library.redaction import redact
from prime.store.changes import Change
from prime.store.store import Store
from prime_kernels.environment import repository_of
from prime_skills.entry import Entry, Kind, SkillError
from prime_skills.finder import EntryFinder
from prime_skills.folder import FOLDERS, EntryFolder, Scope, StoredEntry, slug
from prime_skills.index import SearchIndex
from prime_skills.track_record import TrackRecord

IN_SYSTEM_PROMPT: tuple[Kind, ...] = "prompt", "role"
_WISHES = 50


class Library:
    def __init__(
        self,
        home: Home,
        store: Store,
        settings: Settings,
        workspace: Path | None,
        tell: Callable[[str], None],
    ) -> None:
        """With no workspace it has the user's scope alone. `tell` hears of each problem once."""
        self.home, self.store, self.settings = home, store, settings
        self.project = workspace and repository_of(workspace)
        self._workspace, self._tell = workspace, functools.cache(tell)
        self.visible_audiences = (
            store.people.visible_audiences(settings.audience) if settings.audience else None
        )
        self.finder = EntryFinder(lambda: self.index, self._tell, self._approved)
        self._folders = {kind: self._find_folders(kind) for kind in FOLDERS}

    @property
    def usual_scope(self) -> Scope:
        return "project" if self.project and os.path.exists(self.project / ".git") else "user"

    @functools.cached_property
    def index(self) -> SearchIndex:
        from prime_skills.embedder import Embedder

        embedder, cache = None, self.home.cache
        try:
            if self.settings.embedder.lower() not in ("", "none"):
                embedder = Embedder(self.settings.embedder, cache / "embedders", self._tell)
        except SkillError as error:
            self._tell(str(error))
        return SearchIndex(cache / "index", embedder)

    @functools.cached_property
    def secrets(self) -> Secrets:
        return Secrets.of(self._workspace, self.settings)

    def redact(self, text: str) -> str:
        """Mask the secrets that are known here, and what has the look of one."""
        return redact(self.secrets.mask(text))

    def folders(self, *kinds: Kind) -> list[EntryFolder]:
        """The nearest first."""
        return [shelf for kind in kinds for shelf in self._folders[kind]]

    @property
    def has_private(self) -> bool:
        """In a team, whether it has an entry that not everyone may see."""
        public = self.home.audience_folder(EVERYONE)
        folders = self.folders(*FOLDERS) if self.visible_audiences and self.settings.skills else []
        return any(shelf.list_keys() for shelf in folders if shelf.folder.parent != public)

    def changes(self, limit: int | None = None, since: float = 0, **equal: object) -> list[Change]:
        """In a team, those of its own audience."""
        within = (
            str(self.home.audience_folder(self.visible_audiences[0]))
            if self.visible_audiences
            else ""
        )
        return self.store.changes.latest(limit, since=since, within=within, **equal)

    def own_folder(self, kind: Kind, scope: Scope) -> EntryFolder:
        own = [shelf for shelf in self.folders(kind) if shelf.own]
        return next((shelf for shelf in own if shelf.scope == scope), own[-1])

    def all(self, kind: Kind) -> list[StoredEntry]:
        return self.finder.all(self.folders(kind))

    def find(self, cue: str, folders: list[EntryFolder], limit: int) -> list[StoredEntry]:
        """Return what fits the cue and may be shown unasked, with no index while there are few."""
        found = self.finder.find(cue, folders, limit, self.store.changes.generation())
        return [stored for stored in found if not stored.entry.is_manual]

    def search(self, kind: Kind, query: str, limit: int = 10) -> list[StoredEntry]:
        """By meaning too, however few there are."""
        folders = [shelf for shelf in self.folders(kind) if shelf.list_keys()]
        generation = self.store.changes.generation()
        return self.finder.search(query, folders, limit, generation) if folders else []

    def named(self, kind: Kind, name: str) -> StoredEntry | None:
        plain = slug(name)
        direct = (self.finder.read(shelf, shelf.key(plain)) for shelf in self.folders(kind))
        if stored := next(filter(None, direct), None):
            return stored
        # A file that was written by hand may give another name than its folder has.
        return next((s for s in self.all(kind) if name in (s.entry.name, s.key, s.file.stem)), None)

    def get(self, kind: Kind, name: str) -> StoredEntry:
        if not (stored := self.named(kind, name)):
            raise Missing(f"There is no {kind} {name!r}. List or search them for its name.")
        return stored

    def get_even_broken(self, kind: Kind, name: str) -> StoredEntry:
        """For the user to mend or remove."""
        for shelf in [] if self.named(kind, name) else self.folders(kind):
            if (key := shelf.key(name)) in shelf.list_keys() and (file := shelf.file(key)):
                return StoredEntry(
                    Entry(name, "It could not be read.", ""), shelf, key, Path(file), b""
                )
        return self.get(kind, name)

    def wishes(self) -> list[StoredEntry]:
        """Those that are pinned, the latest first."""
        own = [str(shelf.folder) for shelf in self.folders("skill") if shelf.own or shelf.borrowed]
        found = map(self.at, self.store.changes.wishes(own, _WISHES))
        return [s for s in found if s and (s.entry.origin, s.entry.status) == ("wish", "pinned")]

    def at(self, place: str) -> StoredEntry | None:
        found = (s for s in self.folders("skill", "memory") if s.folder == Path(place).parent)
        return next((self.finder.read(shelf, Path(place).name) for shelf in found), None)

    def record(self, place: str | Path) -> TrackRecord:
        return TrackRecord(*self.store.lessons.tally(str(place)))

    def _approved(self, stored: StoredEntry) -> StoredEntry | None:
        """Return a project's entry as the user last approved it, if a cell has written it since."""
        if not stored.shelf.within:
            return stored
        content = approved_content(self.store.changes, stored.file, stored.content, self._tell)
        return stored.shelf.stored(stored.key, stored.file, content) if content else None

    def _find_folders(self, kind: Kind) -> list[EntryFolder]:
        if not self.visible_audiences:
            return find_folders(self.home, kind, self._workspace)
        places = [
            self.home.audience_folder(each) / FOLDERS[kind] for each in self.visible_audiences
        ]
        return [
            EntryFolder(p, kind, "user", not at, borrowed=bool(at)) for at, p in enumerate(places)
        ]
