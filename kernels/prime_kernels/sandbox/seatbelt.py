"""This module sandboxes processes on macOS, through sandbox-exec."""

import platform
import subprocess

from prime_kernels.sandbox.policy import Confinement

_PROGRAM = "/usr/bin/sandbox-exec"
# sysctls go by name, as kern.procargs2 and kern.proc would show other processes and their keys.
_BASE = """(version 1)
(deny default)
(allow process-exec process-fork file-read* pseudo-tty ipc-posix-sem ipc-posix-shm)
(allow sysctl-read
  (sysctl-name-prefix "hw." "machdep.cpu." "kern.os" "kern.max" "kern.proc.pid." "net.routetable.")
  (sysctl-name "kern.argmax" "kern.boottime" "kern.hostname" "kern.ngroups" "kern.version"
    "kern.secure_kernel" "kern.usrstack64" "sysctl.proc_translated" "vm.loadavg"))
(deny process-info*)
(allow signal process-info* (target same-sandbox))
(allow file-write* file-ioctl
  (literal "/dev/null" "/dev/zero" "/dev/ptmx") (regex #"^/dev/(fd/|ttys)[0-9]+$"))
(allow iokit-open iokit-get-properties)
(allow system-socket)
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"
  "com.apple.system.notification_center" "com.apple.MTLCompilerService"))"""
_NETWORK = """(allow network* (local ip "*:*") (remote ip "*:*"))
(allow network-outbound (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.trustd.agent"
  "com.apple.SystemConfiguration.configd"))"""
_RULE_FORMATS = {
    "hide": "(deny file-read-data file-write* {0})",
    "read": "(allow file-read-data {0}) (deny file-write* {0})",
    "link": "(allow file-read-data {0})",
    "write": "(allow file-read-data file-write* network* {0}) (deny file-write-unlink {1})",
}


class Seatbelt:
    """This back end writes the rules as a Seatbelt profile, where the last match wins."""

    name = "seatbelt"
    caps = False
    logs_writes = False
    has_own_tmp = False

    def problem(self) -> str | None:
        if platform.system() != "Darwin":
            return "sandbox-exec is part of macOS."
        probe = subprocess.run(
            [_PROGRAM, "-p", _BASE, "/usr/bin/true"], capture_output=True, text=True
        )
        return f"sandbox-exec fails: {probe.stderr.strip()}" if probe.returncode else None

    def wrap(self, confinement: Confinement) -> list[str]:
        """Return the arguments, with paths as parameters so that none is read as profile text."""
        lines = [_BASE]
        if confinement.sandbox.network:
            lines.append(_NETWORK)
        words = [_PROGRAM]
        for number, (path, access) in enumerate(confinement.rules.items()):
            filters = (f'({kind} (param "P{number}"))' for kind in ("subpath", "literal"))
            lines.append(_RULE_FORMATS[access].format(*filters))
            words += ["-D", f"P{number}={path if access == 'link' else path.resolve()}"]
        return [*words, "-p", "\n".join(lines), "/usr/bin/env", f"TMPDIR={confinement.temporary}"]
