"""This module runs a Ray cluster on this machine alone."""

import contextlib
import subprocess
import sys
import tempfile

_HEAD = """
import ray, sys
local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": sys.argv[1]}
print(ray.init(num_cpus=2, num_gpus=int(sys.argv[2]), **local).address_info["address"], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def ray_cluster(gpus=0):
    """Yields the flag that names it. Ray takes its GPUs on trust."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,  # the paths of its sockets must be short
        subprocess.Popen([sys.executable, "-c", _HEAD, folder, str(gpus)], **pipes) as head,
    ):
        yield f"--ray={head.stdout.readline().strip()}"
