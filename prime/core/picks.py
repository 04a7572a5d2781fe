"""Store what the user picks in the TUI. A pick counts where no setting says otherwise."""

import msgspec

from prime.core.errors import UsageError
from prime.core.files import replace_file
from prime.core.home import Home


class Picks(msgspec.Struct, frozen=True):
    """The picks are the model and the theme that the user last chose."""

    version: int = 1
    model: str | None = None
    base_url: str | None = None
    theme: str | None = None


def read_picks(home: Home) -> Picks:
    try:
        return msgspec.json.decode(home.picks_file.read_bytes(), type=Picks)
    except (FileNotFoundError, NotADirectoryError):
        return Picks()
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"{home.picks_file} cannot be read: {error}. Delete it.") from error


def remember(home: Home, **picked: str | None) -> None:
    """Store these picks, and keep the others."""
    picks = msgspec.structs.replace(read_picks(home), **picked)
    replace_file(home.picks_file, msgspec.json.encode(picks))
