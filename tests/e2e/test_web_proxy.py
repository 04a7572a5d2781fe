"""With HTTP_PROXY set, no call to this machine goes through it."""

import os

import httpx2
import pytest

from prime.core.home import Home
from prime.core.settings import load_settings
from support.model_server import Code


@pytest.fixture(autouse=True)
def proxy(monkeypatch, closed_url):
    """Every call that goes through this one fails."""
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        for spelling in (name, name.upper()):
            monkeypatch.setenv(spelling, closed_url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "intranet.example")


def test_every_client_reaches_loopback_and_the_users_exceptions_stay(server, workspace):
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"{server.url}/models")
    load_settings(Home.find(), workspace, {})

    for host in ("127.0.0.1", "localhost"):
        assert httpx2.get(f"http://{host}:{server.server_port}/v1/models").is_success
    assert os.environ["NO_PROXY"].startswith("intranet.example,")


@pytest.mark.parametrize("model", ["openai/scripted", "deepseek/deepseek-chat"])
async def test_a_model_and_a_cell_reach_loopback(harness, server, model):
    code = f"import urllib.request as r; done(r.urlopen('{server.url}/models').status)"
    result = await harness.run(Code(code), model=model, sandbox="off", retries=0)

    assert result.answer == "200"
