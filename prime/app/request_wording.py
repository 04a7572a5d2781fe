"""Put requests and decisions into words, for every front end."""

from prime.core.events import Decided, Need, Requested

_ACTIONS = {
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


def describe_need(need: Need, subject: str) -> str:
    """Describe what a request asks to do, without the cell or the command, which `body` gives."""
    named = "" if need in ("cell", "command") else subject
    if need == "trust":  # Its subject is a file's path, and then a hash of its content.
        named = named.rpartition(" ")[0]
    return f"{_ACTIONS[need]} {named}".rstrip()


def heading(request: Requested) -> str:
    """Return the line that says who asks for what."""
    return f"{request.agent or 'Prime'} asks to {describe_need(request.need, request.subject)}"


def body(request: Requested) -> str:
    """Return a request's details: Prime's warning, the code and the reason."""
    code = request.subject if request.need in ("cell", "command") else ""
    has_agents_reason = request.why and request.need not in ("trust", "unconfined")
    why = f"Its reason: {request.why}" if has_agents_reason else request.why
    return "\n".join(filter(None, [request.doubt, code, why])).rstrip()


def verdict(decision: Decided) -> str:
    """Describe a decision, with its scope or its source, and any comment."""
    how = {"settings": "by your settings", "grant": "by an earlier grant"}.get(decision.by)
    outcome = f"Allowed {how or _SCOPES[decision.scope]}." if decision.granted else "Refused."
    return f"{outcome} {decision.comment}".rstrip()
