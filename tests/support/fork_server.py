"""This module runs the `prime` command in forks of a process that has already imported it.

Imports are most of what a short command costs. A fork is a real process, with its own streams,
folder, environment, signals and exit status. Start a new interpreter with `harness.PRIME` instead
to test the start itself, or where the command must be a child of the test.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

_PRELOADED = [
    "prime.cli.main",
    "prime.cli.headless",
    "prime.app.client",
    "prime.app.local_controls",
    "prime.evaluation.evaluate",
    "prime.server.app",
    "prime.server.lifecycle",
    "jupyter_client.asynchronous.client",
    "sqlalchemy.dialects.sqlite",
    "sqlite3",
    "httpcore2",
    "anyio",
    "bs4",
    "tqdm",
]
_MESSAGE_BYTES = 1 << 20


class ForkedCommand:
    """A forked command offers the methods of `subprocess.Popen` that wait for it and stop it."""

    def __init__(self, arguments, channel):
        self.args = ["prime", *arguments]
        self.returncode = None
        self._channel = channel
        self.pid = int(channel.recv(32))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            ending = select.poll()
            ending.register(self._channel, select.POLLIN)
            if not ending.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = int(self._channel.recv(32))
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self._channel.close()


class ForkServer:
    """The fork server starts at the first command, and ends when it is closed."""

    def __init__(self):
        self._variables = dict(os.environ)
        self._lock = threading.Lock()
        self._process = None

    def start(self, arguments, cwd, env, streams):
        """Start `prime` with three open files as its stdin, stdout and stderr."""
        arguments = [os.fspath(each) for each in arguments]
        variables = {name: os.fspath(value) for name, value in env.items()}
        channel, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far_end:
            descriptors = [each.fileno() for each in (far_end, *streams)]
            socket.send_fds(self._connection(), [b"+"], descriptors)
        channel.send(json.dumps([arguments, os.fspath(cwd), variables]).encode())
        return ForkedCommand(arguments, channel)

    def run(self, arguments, cwd, env=None, input="", timeout=None, check=False):
        """Run `prime` to its end, as `subprocess.run` does when it captures text."""
        with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
            reader, writer = os.pipe()
            threading.Thread(target=_feed, args=[writer, input], daemon=True).start()
            with os.fdopen(reader) as stdin:
                process = self.start(arguments, cwd, env or os.environ, [stdin, stdout, stderr])
            with process:
                try:
                    process.wait(timeout)
                finally:
                    process.kill()
            stdout.seek(0)
            stderr.seek(0)
            result = subprocess.CompletedProcess(
                process.args, process.returncode, stdout.read(), stderr.read()
            )
        assert not (check and result.returncode), result.stderr
        return result

    def close(self):
        if self._process:
            self._socket.close()
            self._process.communicate()

    def _connection(self):
        with self._lock:
            if not self._process:
                self._socket, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with far_end:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", __file__, str(far_end.fileno())],
                        env=self._variables,
                        stdin=subprocess.PIPE,  # as in the forks, which inherit its `sys.stdin`
                        pass_fds=[far_end.fileno()],
                    )
        return self._socket


def _feed(pipe, text):
    with contextlib.suppress(BrokenPipeError), os.fdopen(pipe, "w") as file:
        file.write(text)


def _serve(connection):
    """Fork for each request, until the tests end. Only a fork returns, with its request."""
    channels = {}  # by process id; each gets that id, and later the exit status

    def report_endings():
        while channels and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with channels.pop(ended[0]) as channel, contextlib.suppress(ConnectionError):
                channel.send(b"%d" % os.waitstatus_to_exitcode(ended[1]))

    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if woken in select.select([connection, woken], [], [])[0]:
            woken.recv(4096)
            report_endings()
            continue
        descriptors = socket.recv_fds(connection, 1, 4)[1]
        if not descriptors:
            os._exit(0)
        channel = socket.socket(fileno=descriptors[0])
        request = json.loads(channel.recv(_MESSAGE_BYTES))
        pid = os.fork()
        channels[pid] = channel
        for number, stream in enumerate(descriptors[1:]):
            if not pid:
                os.dup2(stream, number)
            os.close(stream)
        if not pid:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (connection, woken, waker, *channels.values()):
                inherited.close()
            return request
        channel.send(b"%d" % pid)


def _become_command(arguments, cwd, variables):
    """Run `prime` in this process, as if it had just been started."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv = ["prime", *arguments]
    importlib.import_module("prime.cli.main").main()


if __name__ == "__main__":
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _become_command(*_serve(socket.socket(fileno=int(sys.argv[1]))))
