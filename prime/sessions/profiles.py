"""A sandbox profile is a named set of settings, which outrank the session's own."""

from msgspec.structs import asdict, replace

from prime.core.errors import UsageError
from prime.core.settings import Settings


def apply_profile(settings: Settings) -> Settings:
    """Return the settings with their profile applied. A team's sandbox is strict by default."""
    if settings.audience:
        settings = replace(settings, sandbox=settings.sandbox or "strict")
    if not settings.profile:
        return settings
    if not (profile := settings.profiles.get(settings.profile)):
        known = (
            f"Use {', '.join(settings.profiles)}." if settings.profiles else "Add it to `profiles`."
        )
        raise UsageError(f"There is no profile {settings.profile!r}. {known}")
    chosen = {name: each for name, each in asdict(profile).items() if each and name != "about"}
    chosen.pop("network", None)
    if profile.network is not None:
        chosen["sandbox"] = "workspace" if profile.network else "strict"
    return replace(settings, **chosen)
