"""MCP servers as they are really written: a careless one, and the official reference servers."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.harness import git
from support.model_server import Code


def text(words):
    return {"type": "text", "text": words}


def by(name, kind):
    return {"properties": {name: {"type": kind}}, "required": [name]}


TOOLS = [
    {"name": "find", "inputSchema": {"anyOf": [by("id", "integer"), by("from", "string")]}},
    {"name": "referred", "inputSchema": {"$ref": "#/$defs/A", "$defs": {"A": by("n", "number")}}},
    {"name": "loose", "inputSchema": {"properties": {"x": True}, "required": True}},
    {"description": "It has no name."},
    {"name": "both"},
    {"name": "sound", "inputSchema": None},
    {"name": "restart"},
]
RESULTS = {
    "both": {"content": [text("Only 2 of 9 are shown.")], "structuredContent": {"rows": [1, 2]}},
    "sound": {
        "content": [
            {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="},
            {"type": "novel", "says": "something"},
        ]
    },
}


class Careless(BaseHTTPRequestHandler):
    """Its list of tools has no last page, and `restart` makes it forget its sessions."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server, asked = self.server, request.get("params", {})
        if request["method"] == "initialize":
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "a", "version": "1"}}
            result = about | {"capabilities": {"tools": {}}, "instructions": "Find first."}
        elif self.headers["Mcp-Session-Id"] != str(server.session):
            self.send_error(404 if self.headers["Mcp-Session-Id"] else 400)
            return
        elif request["method"] == "tools/call":
            server.called.append(asked["name"])
            server.session += asked["name"] == "restart"
            echo = {"content": [text(json.dumps(asked.get("arguments", {})))]}
            result = RESULTS.get(asked["name"], echo)
        else:
            result = {"tools": TOOLS, "nextCursor": "more"}
        self.send_response(200 if "id" in request else 202)
        self.send_header("Content-Type", "application/json")
        self.send_header("Mcp-Session-Id", str(server.session))
        self.end_headers()
        if "id" in request:
            reply = {"jsonrpc": "2.0", "id": request["id"], "result": result}
            self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def careless():
    with ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        server.session, server.called = 0, []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def outputs(harness, home):
    async def run(servers, *cells):
        home.mkdir()
        (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
        await harness.run(*map(Code, cells), "Done.", allow_mcp=list(servers), vision=True)
        return harness.outputs()

    return run


async def test_a_careless_server_can_be_used_in_full(outputs, careless):
    listing, found, both, sound, restarted = await outputs(
        {"odd": {"url": f"http://127.0.0.1:{careless.server_port}/mcp"}},
        "odd = mcp.odd; odd",
        "odd.find(id=1), odd.find(from_='a'), odd.referred(2), odd.loose(x=[])",
        "answer = odd.both(); answer['rows'], answer.text",
        "print(odd.sound())",
        "odd.restart(); odd.find(id=3)",
    )

    assert listing.count("find(") == 1 and listing.endswith("Find first.")
    assert found == "({'id': 1}, {'from': 'a'}, {'n': 2}, {'x': []})"
    assert both.endswith("shown.\n([1, 2], 'Only 2 of 9 are shown.')")
    assert "audio/wav is saved as" in sound and "something" in sound
    assert restarted == "{'id': 3}" and careless.called[-2:] == ["restart", "find"]


@pytest.mark.slow
async def test_the_reference_server_of_every_feature(outputs, harness, tool):
    listing, total, weather, picture, links, resource, slow, refused = await outputs(
        {"all": {"command": tool("mcp-server-everything")}},
        "mcp.all",
        "mcp.all.get_sum(2, b=40)",
        "sorted(mcp.all.get_structured_content('Chicago'))",
        "mcp.all.get_tiny_image()",
        "mcp.all.get_resource_links(2)",
        "mcp.all.get_resource_reference('Blob', 2)",
        "mcp.all.trigger_long_running_operation(duration=0.2, steps=2)",
        "mcp.all.get_sum('two', 1)",
    )

    assert "echo(message)" in listing and "42" in total
    assert weather == "['conditions', 'humidity', 'temperature']"
    assert "MCP logo" in picture and "data:image/png" in str(harness.server.requests[-1])
    assert links.count("[A link to") == 2 and "is saved as" in resource
    assert "completed" in slow and "expected number" in refused


@pytest.mark.slow
async def test_the_reference_server_of_files(outputs, tool, workspace):
    _, edited, listing, refused = await outputs(
        {"files": {"command": tool("mcp-server-filesystem"), "args": ["${workspaceFolder}"]}},
        "from pathlib import Path; file = Path('a.txt').resolve()\n"
        "mcp.files.write_file(file, 'Señal 1')",
        "mcp.files.edit_file(file, [{'oldText': '1', 'newText': '2'}])\n"
        "mcp.files.read_text_file(file)",
        "mcp.files.list_directory(file.parent)",
        "mcp.files.read_text_file(file.parent.parent / 'b.txt')",
    )

    assert edited.count("Señal 2") == 1 and (workspace / "a.txt").read_text() == "Señal 2"
    assert "[FILE] a.txt" in listing and "Access denied" in refused


@pytest.mark.slow
async def test_the_reference_servers_of_git_and_time(outputs, workspace):
    git(workspace, "init", "-q")
    (workspace / "a.txt").write_text("Señal\n")
    servers = {
        name: {"command": sys.executable, "args": ["-m", f"mcp_server_{name}"]}
        for name in ("git", "time")
    }
    staged, log, refused, zone = await outputs(
        servers,
        "import os; here = os.getcwd(); mcp.git.git_add(here, ['a.txt'])\n"
        "print(mcp.git.git_diff_staged(here))",
        "mcp.git.git_commit(here, 'Add Señal'); print(mcp.git.git_log(here, max_count=1))",
        "mcp.git.git_checkout(here, 'nowhere')",
        "print(mcp.time.get_current_time('Asia/Kolkata')['datetime'][-6:])",
    )

    assert "+Señal" in staged and "Add Señal" in log
    assert "Error" in refused and "nowhere" in refused
    assert zone == "+05:30"
