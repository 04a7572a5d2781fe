"""What the host and the supervisor tell each other."""

import json

UNLOGGED = b"?"  # in the log, it says that this sandbox's writes are missing from it


class SupervisorPlan:
    """What the supervisor is to do, as the host has written it."""

    log: str  # the file that gets each written path, with a zero byte after it
    logged: list[str]  # the folders whose paths do, each with a slash after it
    temporary: str  # a folder to remove at the end
    network: bool
    rules: dict[str, str]  # for Landlock to enforce. Empty if the command confines itself
    checks_sockets: bool  # whether Landlock is too old to guard socket files

    def __init__(self, text: str) -> None:
        vars(self).update(json.loads(text))
