"""This module keeps loopback requests from a web proxy, which has a loopback of its own."""

import os

# Not every client knows ranges, so the usual address is named too.
_LOOPBACK = ["localhost", ".localhost", "127.0.0.1", "127.0.0.0/8", "::1", "0.0.0.0"]
_PROXIES = {"http_proxy", "https_proxy", "all_proxy"}


def exempt_loopback() -> None:
    """Add loopback to NO_PROXY, which the HTTP clients of this process and its children obey."""
    if not any(value for name, value in os.environ.items() if name.lower() in _PROXIES):
        return
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if listed.strip() != "*":  # which means every host only while it stands alone
        hosts = dict.fromkeys([*filter(None, map(str.strip, listed.split(","))), *_LOOPBACK])
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(hosts)))
