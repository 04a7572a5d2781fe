"""The real Claude Code and Codex, set up as the manual says, through `prime serve`."""

import json
import os
import subprocess

import pytest

from support.harness import TOKEN
from support.model_server import call, deltas

pytestmark = pytest.mark.slow

WISH = "From now on, indent with tabs."
SHELLS = {"Bash": "command", "exec_command": "cmd"}  # each agent's tool, with its argument
CODEX_SETTINGS = """
model = "prime"
model_provider = "prime"
model_context_window = 32768
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.prime]
name = "Prime"
base_url = "{url}/v1"
env_key = "PRIME_TOKEN"
"""


def runs_a_command(request):
    """Script a model that prints a product in the agent's shell, and repeats the output."""
    names = [tool["function"]["name"] for tool in request.get("tools", [])]
    outputs = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    if outputs:
        return f"It is {outputs[-1].split()[-1]}."
    if not (shell := next(filter(SHELLS.get, names), None)):
        return "A title"
    arguments = json.dumps({SHELLS[shell]: "echo $((6 * 7))"})
    return deltas(call(arguments, shell), finish="tool_calls")


class Agents:
    def __init__(self, url, workspace, home, tool):
        self._workspace, self._tool = workspace, tool
        (home / ".codex").mkdir(parents=True)
        (home / ".codex/config.toml").write_text(CODEX_SETTINGS.format(url=url))
        self._variables = {
            "HOME": str(home),
            "PATH": os.environ["PATH"],
            "PRIME_TOKEN": TOKEN,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": TOKEN,
            "ANTHROPIC_MODEL": "prime",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "65536",
            "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def claude(self, message, *, resumes=False):
        flags = ["--continue"] if resumes else []
        flags += ["--allowedTools", "Bash(echo *)", "--output-format", "json"]
        result = json.loads(self._run("claude", "-p", message, *flags))
        assert result["modelUsage"]["prime"]["contextWindow"] == 65536
        return result["result"]

    def codex(self, message, *, resumes=False):
        command = ["exec", "--skip-git-repo-check", *(["resume", "--last"] if resumes else [])]
        return self._run("codex", *command, message).strip()

    def _run(self, program, *words):
        return subprocess.check_output(
            [self._tool(program), *words],
            cwd=self._workspace,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=120,
        )


@pytest.mark.parametrize(("first", "second"), [("claude", "codex"), ("codex", "claude")])
def test_a_correction_in_one_agent_reaches_the_other(
    harness, server, tool, tmp_path, first, second
):
    served = harness.serve(PRIME_LEARN="auto", PRIME_LEARN_TOKENS="0")
    agents = Agents(served.url, harness.workspace, tmp_path / "user", tool)
    server.answer = runs_a_command

    assert getattr(agents, first)("Multiply six by seven") == "It is 42."
    assert WISH not in str(server.requests)
    getattr(agents, first)(f"No. {WISH}", resumes=True)
    assert getattr(agents, second)("Write a loop") == "It is 42."

    assert WISH in str(server.requests[-1]["messages"])
    assert len(served.http.get("/v1/sessions?proxied=true").json()) == 2
