"""This module defines what the host and the supervisor pass to each other."""

import json

UNLOGGED = b"?"  # in the log, it says that this sandbox's writes are missing from it


class SupervisorPlan:
    """The plan holds the host's instructions to the supervisor, parsed from JSON."""

    log: str  # the file that gets each written path, with a zero byte after it
    logged: list[str]  # the folders whose paths are logged, each with a slash after it
    temporary: str  # a folder to remove at the end
    network: bool
    rules: dict[str, str]  # for Landlock to enforce. Empty if the command confines itself
    checks_sockets: bool  # whether Landlock is too old to guard socket files

    def __init__(self, text: str) -> None:
        vars(self).update(json.loads(text))
