"""Sessions and subagents on kernels behind a real Jupyter Kernel Gateway."""

import asyncio
import contextlib
import io
import os
import subprocess
import sys

import httpx2
import pytest

from prime.core.errors import UsageError
from prime.core.pictures import pictures_in
from support.harness import needs_sandbox, wait_until
from support.model_server import Code
from support.serving import free_port

pytestmark = [pytest.mark.slow, needs_sandbox]

TOKEN = "a-gateway-token"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("far"), free_port()
    variables = {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "KG_AUTH_TOKEN": TOKEN,
        "PLACE": "far",
    }
    command = [sys.executable, "-m", "kernel_gateway", f"--port={port}"]
    command.append("--JupyterWebsocketPersonality.list_kernels=True")
    headers, url = {"Authorization": f"token {TOKEN}"}, f"http://127.0.0.1:{port}"

    def answers():
        with contextlib.suppress(httpx2.TransportError):
            return client.get("/api").is_success

    with (
        subprocess.Popen(command, env=variables, cwd=home) as process,
        httpx2.Client(base_url=url, headers=headers, trust_env=False) as client,
    ):
        try:
            wait_until(answers, 60)
            yield client
        finally:
            process.terminate()


@pytest.fixture
def far(gateway, harness, tmp_path, monkeypatch):
    monkeypatch.setenv("FAR_PASS", TOKEN)
    profile = {
        "url": str(gateway.base_url),
        "token_env": "FAR_PASS",
        "workspace": f"{tmp_path}/far",
    }
    harness.settings["remotes"] = {"big": profile}
    yield tmp_path / "far"
    assert gateway.get("/api/kernels").json() == []


async def test_a_session_and_its_subagent_run_there_and_resume(harness, server, far, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "on the host")
    server.script_by_task(
        Do=[
            Code(
                "import os; n = len(data)\n"
                "print(os.environ['PLACE'], {'SOME_API_KEY', 'KG_AUTH_TOKEN'} & {*os.environ})"
            ),
            Code("from PIL import Image; show(Image.new('L', (3, 3)))\n!touch made ../outside"),
            Code(
                "found = spawn('Double', inputs={'n': n}).result() | {ask('Hi')}\n"
                "done(found == {24_000_000, 'far', 'A summary.'})"
            ),
            Code("done(n)"),
        ],
        Double=[Code("import os; done({2 * n, os.environ['PLACE']})")],
    )
    inputs = {"data": io.BytesIO(b"x" * 12_000_000)}
    far.mkdir()
    (far / "private").write_text("words")
    check = "test -e made && ! grep words private"
    result = await harness.run(remote="big", inputs=inputs, check=check, hide=["private"])

    assert (result.status, result.answer) == ("done", "True") and (far / "made").exists()
    assert harness.outputs()[0] == "far set()" and not (far.parent / "outside").exists()
    assert pictures_in(server.requests[2]["messages"][-1])
    assert f"{far} (on the machine big)" in server.requests[0]["messages"][0]["content"]
    assert (await harness.run(resume=result.session, task="Again")).answer == "12000000"


async def test_values_pass_between_a_local_agent_and_a_remote_one(harness, server, far):
    spawn = "spawn('Work', remote='big', inputs={'f': lambda x: x + 1}).result()"
    server.script_by_task(
        Do=[
            Code("spawn('Work', remote='no')"),
            Code(f"import os; done([{spawn}, 'FAR_PASS' in os.environ])"),
        ],
        Work=[Code("import os; done((f(1), os.environ['PLACE'], range(3)))")],
    )

    assert (await harness.run()).answer == "[(2, 'far', range(0, 3)), False]"
    assert "Use big" in harness.outputs()[0]


async def test_a_timeout_a_death_and_a_lost_gateway_kernel_keep_the_variables(
    harness, server, far, gateway
):
    async def cut():
        while not (far / "now").exists():
            await asyncio.sleep(0.05)
        [kernel] = gateway.get("/api/kernels").json()
        await asyncio.to_thread(gateway.delete, f"/api/kernels/{kernel['id']}")

    cells = [
        "import os, time; n = 7",
        "time.sleep(60)",
        "os._exit(3)",
        "!touch now; sleep 60",
        "done(n)",
    ]
    result, _ = await asyncio.gather(
        harness.run(*map(Code, cells), remote="big", cell_timeout=4), cut()
    )

    _, slow, dead, *_ = harness.outputs()
    assert result.answer == "7" and "limit of 4 s" in slow and "exit status 3" in dead


async def test_a_gateway_that_cannot_be_had_is_named(harness, far, monkeypatch):
    monkeypatch.setenv("FAR_PASS", "wrong")
    result = await harness.run(Code("1"), remote="big")

    assert result.status == "error" and "401" in result.reason and "remotes.big" in result.reason
    with pytest.raises(UsageError, match="no remote 'small'"):
        await harness.run(remote="small")
