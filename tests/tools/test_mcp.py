"""MCP servers: real ones from PyPI, and one that misbehaves."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from prime.core import events as e
from prime.core.home import Home
from prime.tools.mcp_servers import find_servers
from support.harness import json_lines, needs_sandbox, wait_until
from support.model_server import Code
from support.serving import free_port

ODD = {
    "command": sys.executable,
    "args": [str(Path(__file__).parents[1] / "support/mcp_server.py")],
}
CLEAN = '{"mcpServers": {"a": {"command": "run", "args": ["${WHO:-x}", 1]}}}'


@pytest.fixture
def servers(home):
    def write(file=home / "mcp.json", **named):
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps({"mcpServers": named}))

    return write


def found(workspace):
    return find_servers(Home.find(), workspace)


async def test_tools_of_two_real_servers_are_functions(harness, server, servers, workspace):
    subprocess.run(["git", "init", "-q", "-b", "trunk"], cwd=workspace, check=True)
    servers(
        **{
            n: {"command": sys.executable, "args": ["-m", f"mcp_server_{n}"]}
            for n in ("time", "git")
        }
    )
    (workspace / "mcp_server_time.py").write_text("raise SystemExit('It ran on the host')")
    cells = [
        "convert = mcp.time.convert_time\n"
        "print(convert('UTC', '12:00', target_timezone='Asia/Tokyo')['time_difference'])",
        "from pathlib import Path; mcp.git.git_status(Path.cwd())",
        "mcp.git",
        "help(convert)",
        "convert('UTC', '12:00', 'Nowhere')",
        "convert(zone=1)",
        "mcp.gti",
    ]
    await harness.run(*map(Code, cells), "Done.", allow_mcp=["time", "git"])

    difference, status, listing, helped, failed, misused, unknown = harness.outputs()
    assert difference == "+9.0h" and "On branch trunk" in status
    assert "git_commit(repo_path, message)" in listing and "source_timezone: str" in helped
    assert "Nowhere" in failed and "It takes (source_timezone" in misused and "time, git" in unknown
    system = server.requests[0]["messages"][0]["content"]
    assert "Servers: time, git" in system and "git_status" not in system
    assert not [
        each for each in psutil.Process().children(True) if "mcp_server_git" in each.cmdline()
    ]


async def test_a_bad_server_delays_nothing_and_keys_stay_on_the_host(harness, servers, monkeypatch):
    monkeypatch.setattr("prime.tools.mcp_connection.START_SECONDS", 600)
    monkeypatch.setenv("ODD_TOKEN", 'a-long-"secret"')
    monkeypatch.setenv("DB_PASSWORD", "nobody")
    servers(
        odd=ODD | {"env": {"KEY": "${ODD_TOKEN}", "WHO": "${UNSET:-nobody}"}},
        silent={"command": "sleep", "args": [600]},
        broken={"command": "sh", "args": ["-c", "echo no licence >&2"]},
        unset={"command": "${NOT_SET}"},
        nameless={},
    )
    cells = [
        "import threading; threading.Thread(target=dir, args=[mcp.silent], daemon=True).start()",
        "import os; get = mcp.odd.read_variable\n"
        "get('KEY'), get('WHO', True), 'ODD_TOKEN' in os.environ",
        "mcp.odd.crash()",
        "get('WHO')",
        "import os, time; os.kill(int(get('PID')), 9); time.sleep(0.5); get('WHO')",
        "mcp.broken",
        "mcp.unset",
    ]
    await harness.run(*map(Code, cells), "Done.", sandbox="off")

    _, read, crashed, again, revived, broken, unset = harness.outputs()
    assert (
        read.endswith("back.]\n([secret], NOBODY, False)")
        and again == revived == "nobody"
        and "odd failed" in crashed
    )
    assert "no licence" in broken and "${NOT_SET}" in unset
    assert "nameless" in harness.seen(e.Notice)[0].text
    assert not [each for each in psutil.Process().children(True) if each.name() == "sleep"]


async def test_a_server_that_never_answers_is_given_up(harness, servers, monkeypatch):
    monkeypatch.setattr("prime.tools.mcp_connection.START_SECONDS", 0.5)
    servers(silent={"command": "sleep 600"})
    await harness.run(Code("mcp.silent"), "Done.", sandbox="off")

    assert "did not start within 0.5 s" in harness.outputs()[0]


@needs_sandbox
async def test_a_projects_servers_need_trust_and_obey_the_modes(harness, servers, workspace):
    servers(workspace / ".mcp.json", odd=ODD)
    cell = Code("mcp.odd.read_variable('HOME') and 'read'")

    await harness.run(cell, "Done.", sandbox="workspace")
    assert "prime approvals trust .mcp.json" in harness.outputs()[0]
    assert ".mcp.json" in harness.cli("approvals", "trust").stderr
    await harness.run(cell, "Done.", sandbox="strict")
    assert "--allow-mcp" in harness.outputs()[0]
    await harness.run(cell, Code("mcp.odd.crash()"), "Done.", sandbox="workspace", mode="plan")
    assert harness.outputs()[0] == "'read'" and "not marked as read-only" in harness.outputs()[1]
    servers(workspace / ".mcp.json", odd=ODD, other=ODD)
    assert {
        each["trusted"] for each in json_lines(harness.cli("mcp", "list", "--json").stdout)
    } == {False}


@needs_sandbox
async def test_no_cell_gives_a_trusted_folder_a_server(harness, servers, workspace):
    await harness.run(Code("!echo {} > .mcp.json"), "Done.", trusted=[str(workspace)])
    assert not (workspace / ".mcp.json").exists()

    servers(workspace / ".mcp.json", odd=ODD)
    await harness.run(Code("!echo {} > .mcp.json"), "Done.", trusted=[str(workspace)])
    assert list(found(workspace).servers) == ["odd"]


async def test_a_login_is_kept_and_a_header_needs_none(harness, servers, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}/mcp"
    static = {"url": url, "headers": {"Authorization": "Bearer a-static-token"}}
    servers(far={"type": "streamable-http", "url": url}, static=static)
    browser = "import httpx2, sys; httpx2.get(sys.argv[1], follow_redirects=True, trust_env=False)"
    (tmp_path / "browser.py").write_text(browser)
    cells = [Code(f"mcp.{name}.read_variable('PLACE')") for name in ("far", "static")]
    command, variables = [ODD["command"], *ODD["args"], str(port)], os.environ | {"PLACE": "far"}
    with subprocess.Popen(command, env=variables) as far:
        try:
            wait_until(lambda: psutil.Process(far.pid).net_connections(), 60)
            await harness.run(*cells, "Done.", sandbox="off")
            before = harness.outputs()
            opener = {"BROWSER": f"{sys.executable} {tmp_path}/browser.py %s &"}
            login = harness.cli("mcp", "login", "far", env=os.environ | opener, timeout=60)
            await harness.run(cells[0], "Done.", sandbox="off")
        finally:
            far.kill()

    assert "prime mcp login far" in before[0] and before[1] == "far"
    assert "far has 3 tools" in login.stdout and harness.outputs() == ["far"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"\ufeff// mine\r\n{CLEAN[:-1]}, /* end */ }}\r\n\r\n".replace("1]", "1,]"),
        CLEAN.replace("mcpServers", "servers").replace("${", "${env:"),
        CLEAN.replace("mcpServers", "MCP_Servers").replace(
            '"command"', '"type": "STDIO", "Command"'
        ),
    ],
)
def test_a_file_as_people_save_it_loads(home, workspace, text):
    home.mkdir()
    (home / "mcp.json").write_text(text, newline="")
    [server] = found(workspace).servers.values()

    assert list(map(server.expand, server.definition.args)) == ["x", "1"]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (CLEAN[:-1].encode(), "line 1"),
        (b"PK\0\0", "UTF-8"),
        (b"[]", "object"),
        (b"[" * 5000, "cannot be read"),
        (b'{"a": {"command": "run"}}', "mcpServers"),
        (b'{"servers": []}', "no object"),
        (b'{"servers": {"a": {"command": "x"}, "a": {}}}', "Duplicate"),
        (b'{"servers": {"a": {"command": [1]}}}', "command"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_named_and_the_others_count(home, workspace, servers, content, why):
    servers(workspace / ".mcp.json", b=ODD)
    home.mkdir()
    (home / "mcp.json").write_bytes(content)
    [problem] = found(workspace).problems

    assert re.search(f"mcp.json.*{why}", problem) and list(found(workspace).servers) == ["b"]


async def test_a_tool_that_a_server_gains_can_be_called(harness, servers):
    servers(odd=ODD)
    await harness.run(Code("mcp.odd.grow(); mcp.odd.later()"), "Done.", allow_mcp=["odd"])

    assert harness.outputs() == ["grown"]
