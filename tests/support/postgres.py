"""This module runs a real PostgreSQL on loopback."""

import contextlib
import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from support.harness import wait_until
from support.serving import free_port

PGBOUNCER = shutil.which("pgbouncer") or "/usr/sbin/pgbouncer"


def programs():
    """Debian keeps them off the PATH."""
    found = shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"), default="")  # noqa: PTH207
    return found and Path(found).resolve().parent


@contextlib.contextmanager
def postgres():
    """Yields a function that makes an empty database, and returns its URL."""
    port, user = free_port(), "nobody" if os.getuid() == 0 else None  # it refuses to be root
    root = f"postgresql://prime@127.0.0.1:{port}"

    def execute(statement):
        with (
            contextlib.suppress(psycopg.OperationalError),
            psycopg.connect(f"{root}/postgres", autocommit=True) as connection,
        ):
            return connection.execute(statement)

    def make():
        name = f"d{secrets.token_hex(4)}"
        assert execute(f"create database {name}")
        return f"{root}/{name}"

    with tempfile.TemporaryDirectory(prefix="prime-postgres-", dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)
        how = {"user": user, "cwd": "/", "stdout": subprocess.DEVNULL}
        words = ["-D", folder, "-U", "prime", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run([programs() / "initdb", *words], check=True, **how)
        words = ["-D", folder, "-p", str(port), "-h", "127.0.0.1", "-k", folder]
        with subprocess.Popen([programs() / "postgres", *words], **how) as process:
            try:
                wait_until(lambda: execute("select 1"))
                yield make
            finally:
                process.send_signal(signal.SIGQUIT)


@contextlib.contextmanager
def pgbouncer(url):
    """Yield the database's URL through PgBouncer, which shares connections by transaction."""
    port, server = free_port(), urlsplit(url)
    pooled = url.replace(str(server.port), str(port))
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        (settings := Path(folder, "pgbouncer.ini")).write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=prime\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
        )
        user = "nobody" if os.getuid() == 0 else None
        with subprocess.Popen([PGBOUNCER, "-q", settings], user=user, cwd="/") as process:
            try:
                wait_until(lambda: _answers(pooled))
                yield pooled
            finally:
                process.kill()


def _answers(url):
    with contextlib.suppress(psycopg.OperationalError), psycopg.connect(url):
        return True
