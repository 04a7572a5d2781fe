"""Changes of settings, model, roles and code."""

from collections.abc import Mapping, Sequence
from typing import Any

import tomlkit

from prime_archive.backend import NoProposal
from prime_archive.operators.teacher import Teacher, ask, study
from prime_archive.search import SearchRound
from prime_archive.variant import ROLES, SETTINGS, Variant, digest_of

_TRACES_FOR_ROLES, _TRACES_FOR_CODE = 4, 8


async def tune(choices: Mapping[str, Sequence[Any]], operator: str, round: SearchRound) -> Variant:
    """One setting, to a value that no variant has had beside these files."""
    parent, known = round.parent, {each.digest for each in round.backend.variants()}
    if "setting" not in round.state.replies:
        fresh = [
            (name, value)
            for name, values in choices.items()
            for value in values
            if digest_of(parent.files | _with(parent, name, value)) not in known
        ]
        if not fresh:
            raise NoProposal("All values have been tried.")
        round.state.replies["setting"] = round.random.choice(fresh)
    name, value = round.state.replies["setting"]
    reason = f"It sets {name} to {value}."
    return round.backend.derive(parent, _with(parent, name, value), reason, operator)


async def cast(teacher: Teacher, round: SearchRound) -> Variant:
    """Add, change or remove a role for subagents."""
    parent, traces = round.parent, await study(round, teacher, _TRACES_FOR_ROLES)
    roles = "\n\n".join(f"{name}:\n{text}" for name, text in parent.roles.items()) or "none"
    instructions = teacher.text(parent, "cast.md")
    said = await ask(round, teacher, "Cast", instructions, roles=roles, traces="\n\n".join(traces))
    if said["action"] == "none":
        raise NoProposal(said["diagnosis"])
    name = said["name"].strip(' "`').lower().replace(" ", "-")
    changes = {f"{ROLES}{name}.md": "" if said["action"] == "remove" else said["brief"]}
    return round.backend.derive(parent, changes, said["diagnosis"], "roles")


async def rewrite(teacher: Teacher, round: SearchRound) -> Variant:
    """The agent reads the variant's failures, and edits its code."""
    parent, traces = round.parent, await study(round, teacher, _TRACES_FOR_CODE)
    made = await round.rollouts.consult("code", lambda: teacher.rewrite(parent, traces))
    return round.backend.derive(parent, made["changes"], made["reason"], "code")


def _with(variant: Variant, name: str, value: Any) -> dict[str, str]:
    return {SETTINGS: tomlkit.dumps(variant.settings | {name: value}, sort_keys=True)}
