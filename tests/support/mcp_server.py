"""This MCP server does what real ones do not on demand. With a port, it serves HTTP and OAuth."""

import os
import secrets
import sys

from mcp.server.auth import provider as auth
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken


class Issuer:
    """It lets everyone in."""

    def __init__(self):
        self.known = {"a-static-token": auth.AccessToken(token="static", client_id="", scopes=[])}

    async def get_client(self, key):
        return self.known.get(key)

    load_access_token = get_client

    async def register_client(self, client):
        self.known[client.client_id] = client

    async def authorize(self, client, asked):
        fields = asked.model_dump(exclude={"state", "scopes"}) | {"client_id": client.client_id}
        code = secrets.token_hex()
        self.known[code] = auth.AuthorizationCode(code=code, scopes=[], expires_at=4e9, **fields)
        return auth.construct_redirect_uri(str(asked.redirect_uri), code=code, state=asked.state)

    async def load_authorization_code(self, _client, code):
        return self.known.get(code)

    async def exchange_authorization_code(self, client, code):
        token = secrets.token_hex()
        fields = {"client_id": client.client_id, "scopes": [], "resource": code.resource}
        self.known[token] = auth.AccessToken(token=token, **fields)
        return OAuthToken(access_token=token)


port, options = int(sys.argv[1]) if sys.argv[1:] else None, {}
if port:
    url, open_to_all = f"http://127.0.0.1:{port}", ClientRegistrationOptions(enabled=True)
    places = {"issuer_url": url, "resource_server_url": f"{url}/mcp"}
    options = {"auth": AuthSettings(**places, client_registration_options=open_to_all)}
    options["auth_server_provider"] = Issuer()
server = MCPServer("odd", **options)


@server.tool("read-variable", annotations={"readOnlyHint": True})
def variable(name: str, shout: bool = False) -> str:
    """Read a variable."""
    return os.environ[name].upper() if shout else os.environ[name]


@server.tool()
def crash() -> None:
    os._exit(1)


@server.tool()
def grow() -> None:
    server.add_tool(lambda: "grown", "later")


os.environ["PID"] = str(os.getpid())
print("Starting up, on the wrong stream", flush=True)
server.run("streamable-http", port=port) if port else server.run()
