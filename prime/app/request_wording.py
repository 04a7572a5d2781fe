"""Requests and decisions in words, for every front end."""

from prime.core.events import Decided, Need, Requested

_WISHES = {
    "cell": "run this cell",
    "read": "read",
    "write": "write in",
    "network": "use the network",
    "env": "see the variable",
    "command": "run this outside the sandbox",
    "mcp": "use the MCP server",
    "sandbox": "use the network, in the sandbox",
    "unconfined": "run cells with no sandbox",
    "trust": "use the project's settings in",
}
_SCOPES = {"once": "once", "session": "for this session", "always": "always, in this folder"}


def wish(need: Need, subject: str) -> str:
    """Less the code of a cell or a command, which `body` gives."""
    named = "" if need in ("cell", "command") else subject
    return f"{_WISHES[need]} {named.rpartition(' ')[0] if need == 'trust' else named}".rstrip()


def heading(request: Requested) -> str:
    return f"{request.agent or 'Prime'} asks to {wish(request.need, request.subject)}"


def body(request: Requested) -> str:
    code = request.subject if request.need in ("cell", "command") else ""
    is_agents = request.why and request.need not in ("trust", "unconfined")
    why = f"Its reason: {request.why}" if is_agents else request.why
    return "\n".join(filter(None, [request.doubt, code, why])).rstrip()


def verdict(decision: Decided) -> str:
    how = {"settings": "by your settings", "grant": "by an earlier grant"}.get(decision.by)
    outcome = f"Allowed {how or _SCOPES[decision.scope]}." if decision.granted else "Refused."
    return f"{outcome} {decision.comment}".rstrip()
