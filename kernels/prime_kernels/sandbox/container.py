"""This module sandboxes processes with Podman or Docker, on Linux."""

import os
import platform
import subprocess
from pathlib import Path

from prime_kernels.errors import KernelError
from prime_kernels.programs import find_program
from prime_kernels.sandbox.policy import Confinement, Rules, gpu_devices

_IMAGE = "localhost/prime-empty"
_EMPTY_ARCHIVE = bytes(1024)
_NOT_MOUNTED = {"dev", "proc", "sys", "lost+found"}
_TIMEOUT_SECONDS = 60


class Container:
    """This back end runs an empty image, with the machine's own folders mounted in it.

    So nothing is downloaded, and cells find the same programs and environments as elsewhere.
    """

    name = "container"
    caps = True
    logs_writes = False
    has_own_tmp = True

    def __init__(self, workspace: Path) -> None:
        self._engine = find_program("podman", workspace) or find_program("docker", workspace) or ""
        self._rootless = False

    def problem(self) -> str | None:
        if not self._engine or platform.system() != "Linux":
            return "Containers need Podman or Docker, on Linux."
        try:
            if self._run_engine("images", "--quiet", _IMAGE) == "":
                self._run_engine("import", "-", _IMAGE, data=_EMPTY_ARCHIVE)
            self._rootless = "rootless" in self._run_engine("info").lower().replace(
                "rootless: false", ""
            )
            system = map(Path, ("/usr", "/bin", "/lib", "/lib64"))
            mounts = _mounts({path: "read" for path in system if path.exists()})
            self._run_engine("run", "--rm", "--network=none", *mounts, _IMAGE, "/bin/sh", "-c", "")
        except subprocess.CalledProcessError as error:
            return f"{self._engine} fails: {error.stderr.decode(errors='replace').strip()[-300:]}"
        except subprocess.TimeoutExpired:
            return f"{self._engine} does not answer."
        return None

    def wrap(self, confinement: Confinement) -> list[str]:
        sandbox = confinement.sandbox
        tops = [path for path in Path("/").iterdir() if path.name not in _NOT_MOUNTED]
        system: Rules = {top: "read" for top in tops if top.is_dir() and os.access(top, os.X_OK)}
        words = [self._engine, "run", "--rm", "--read-only", "--cap-drop=ALL", "--shm-size=2g"]
        words += ["--security-opt=no-new-privileges", "--security-opt=label=disable"]
        words += [f"--network={'host' if sandbox.network else 'none'}", "--uts=host"]
        if not self._rootless:  # where root inside is the user outside
            words.append(f"--user={os.getuid()}:{os.getgid()}")
        if sandbox.memory:
            words += [f"--memory={sandbox.memory}", f"--memory-swap={sandbox.memory}"]
        words.append(f"--pids-limit={sandbox.processes or -1}")
        nodes = [node for each in gpu_devices() for node in (each, *each.glob("*"))]
        words += [f"--device={node}" for node in nodes if node.is_char_device()]
        # Variables are passed by name only, so that no value shows in the list of processes.
        words += [f"--env={name}" for name in confinement.variables if name != "TMPDIR"]
        words += ["--env=TMPDIR=/tmp", f"--workdir={confinement.workspace}"]
        return [*words, *_mounts(system | confinement.rules), _IMAGE]

    def _run_engine(self, *words: str, data: bytes = b"") -> str:
        command = [self._engine, *words]
        result = subprocess.run(
            command, input=data, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True
        )
        return result.stdout.decode(errors="replace").strip()


def _mounts(rules: Rules) -> list[str]:
    words = []
    for path, access in sorted(rules.items()):
        if ":" in str(path):
            raise KernelError(f"A container cannot mount {path}, which has a colon. Rename it.")
        if access != "hide":
            words.append(f"--volume={path}:{path}:{'rw' if access == 'write' else 'ro'}")
        elif path.is_dir():
            words.append(f"--tmpfs={path}:rw,exec,mode=1777")
        else:
            words.append(f"--volume=/dev/null:{path}:ro")
    return words
