"""This module builds the command line that starts a command under the supervisor."""

import json
import sys
from pathlib import Path

from prime_kernels.sandbox.policy import Confinement

_START = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from prime_kernels.supervisor.main import main; main()"
)


def supervised(
    confinement: Confinement, rules: dict[str, str], *, checks_sockets: bool = False
) -> list[str]:
    """Return the arguments to put before a command. With `rules`, Landlock confines it."""
    plan = {
        "log": str(confinement.write_log),
        "logged": [f"{folder}/" for folder in confinement.logged],
        "temporary": str(confinement.temporary),
        "network": confinement.sandbox.network,
        "rules": rules,
        "checks_sockets": checks_sockets,
    }
    packages = Path(__file__).parents[2]
    return [sys.executable, "-I", "-S", "-c", _START, str(packages), json.dumps(plan)]
