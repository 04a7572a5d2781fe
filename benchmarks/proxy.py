"""Measure what `prime serve` adds to the time to a first token, beside the LiteLLM proxy.

It exits with 1 if the target is missed. LiteLLM gets an environment of its own, .venv/litellm.
"""

import contextlib
import http.client
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from instant_model import InstantModel, Json
from targets import report
from uv import find_uv_bin

PEER = Path(__file__).resolve().parent.parent / ".venv/litellm"
CONVERSATIONS, TURNS, SKILLS = 60, 5, 30
TOKEN = "sk-benchmark"
SYSTEM = {"role": "system", "content": "You are a careful assistant. " * 300}
TOPICS = ["invoices", "tests", "plots", "backups", "releases", "logs"]


@contextlib.contextmanager
def started(command: list[str], folder: str, **variables: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    words = [*command, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(words, cwd=folder, env=os.environ | variables, **quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def first_token(connection: http.client.HTTPConnection, messages: list[Json]) -> float:
    body = json.dumps({"model": "scripted", "messages": messages, "stream": True})
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    began = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", body.encode(), headers)
    response = connection.getresponse()
    while b"Done" not in (line := response.readline()):
        assert line, response.status
    taken = time.perf_counter() - began
    response.read()
    return taken * 1000


def measure(ports: dict[str, int]) -> dict[str, list[float]]:
    """Time the endpoints in turn, so that learning in the background slows all alike."""
    connections = {name: http.client.HTTPConnection("127.0.0.1", p) for name, p in ports.items()}
    times: dict[str, list[float]] = {name: [] for name in ports}
    for number in range(CONVERSATIONS + 2):
        messages = [SYSTEM]
        for turn in range(TURNS):
            topic = TOPICS[(number + turn) % len(TOPICS)]
            messages.append({"role": "user", "content": f"Tidy up the {topic} of week {number}."})
            for name, connection in connections.items():
                taken = first_token(connection, messages)
                times[name] += [taken] * (number >= 2)
                time.sleep(0.02)  # what a proxy does after a reply is not the next one's cost
            messages.append({"role": "assistant", "content": "Done."})
    return times


def counters(port: int) -> dict[str, float]:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", "/metrics", headers={"x-api-key": TOKEN})
    found = re.findall(r"^prime_(\w+) (\S+)", connection.getresponse().read().decode(), re.M)
    return {name: float(value) for name, value in found}


def main() -> int:
    if not (PEER / "bin/litellm").exists():
        subprocess.run([find_uv_bin(), "venv", "-q", PEER], check=True)
        subprocess.run([find_uv_bin(), "pip", "install", "-qp", PEER, "litellm[proxy]"], check=True)
    model = InstantModel(lambda *_: {"content": "Done."}, 10**9)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for number in range(SKILLS):
            topic = TOPICS[number % len(TOPICS)]
            (place := Path(folder, "home/skills", f"{topic}-{number}")).mkdir(parents=True)
            (place / "SKILL.md").write_text(f"To tidy up {topic}, follow rule {number}. " * 8)
        target = {"model": "openai/scripted", "api_base": model.url, "api_key": "none"}
        config = {"model_list": [{"model_name": "scripted", "litellm_params": target}]}
        Path(folder, "litellm.yaml").write_text(json.dumps(config))
        prime = [sys.executable, "-m", "prime", "serve", "--model=openai/scripted"]
        prime.append(f"--base-url={model.url}")
        own = {"PRIME_HOME": f"{folder}/home", "PRIME_TOKEN": TOKEN, "PRIME_LEARN": "auto"}
        theirs = {"LITELLM_MASTER_KEY": TOKEN, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        litellm = [str(PEER / "bin/litellm"), "--config=litellm.yaml"]
        ports = {
            "No proxy": model.server_port,
            "Prime": stack.enter_context(started(prime, folder, **own)),
            "LiteLLM": stack.enter_context(started(litellm, folder, **theirs)),
        }
        times, counted = measure(ports), counters(ports["Prime"])
    assert counted["proxy_steps_total"] == (CONVERSATIONS + 2) * TURNS
    medians = {name: statistics.median(each) for name, each in times.items()}
    added = {name: each - medians["No proxy"] for name, each in medians.items()}
    print("| | Median, ms | Added, ms | 95th percentile, ms |\n|---|---|---|---|")
    for name, each in times.items():
        worst = statistics.quantiles(each, n=20)[-1]
        print(f"| {name} | {medians[name]:.1f} | {added[name]:.1f} | {worst:.1f} |")
    recall = counted["proxy_recall_seconds_sum"] / counted["proxy_recall_seconds_count"] * 1000
    print(f"\nRecall took {recall:.1f} ms a request. Learning made {model.summaries} requests.")
    return report([("Added time, against LiteLLM's", added["Prime"] / added["LiteLLM"], 0.5)])


if __name__ == "__main__":
    sys.exit(main())
