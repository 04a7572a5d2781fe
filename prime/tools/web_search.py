"""Search through the user's provider, whose key stays on the host."""

import html
import os
import re
from typing import Any

from prime.core.errors import PrimeError
from prime.core.events import Json
from prime.core.settings import Settings

_URLS = {
    "brave": "https://api.search.brave.com/res/v1/web/search",
    "tavily": "https://api.tavily.com/search",
}
_MAX_RESULTS = 20
_TIMEOUT_SECONDS = 30


def obstacle(settings: Settings) -> str | None:
    """Return why search cannot be used, or None if it is set up."""
    if not (provider := settings.search):
        return "No search is set up. The user can set `search` to brave, tavily or searxng."
    if provider not in _URLS:
        return None if settings.search_url else "Set search_url to SearXNG's /search page."
    variable = _key_variable(provider)
    return None if os.environ.get(variable) else f"Search needs a key. Set {variable}."


async def search(settings: Settings, query: str, limit: int) -> list[Json]:
    """Return up to `limit` results, each with its title, URL and snippet."""
    import httpx2

    provider = str(settings.search)
    limit = min(max(limit, 1), _MAX_RESULTS)
    url = settings.search_url or _URLS[provider]
    key = os.environ.get(_key_variable(provider), "").strip()
    request: dict[str, Any] = {"method": "GET", "params": {"q": query, "format": "json"}}
    if provider == "brave":
        request |= {
            "params": {"q": query, "count": limit},
            "headers": {"X-Subscription-Token": key},
        }
    elif provider == "tavily":
        body = {"query": query, "max_results": limit}
        headers = {"Authorization": f"Bearer {key}"}
        request = {"method": "POST", "json": body, "headers": headers}
    try:
        async with httpx2.AsyncClient(timeout=_TIMEOUT_SECONDS) as client:
            response = await client.request(url=url, **request)
        if not response.is_success:
            raise ValueError(f"it answers {response.status_code} {response.reason_phrase}")
        found = response.json()
        return [_result(each) for each in found.get("web", found).get("results", [])[:limit]]
    except (httpx2.HTTPError, ValueError, LookupError, AttributeError, TypeError) as error:
        why = (str(error) or repr(error)).replace(key or "\0", "[secret]")
        raise PrimeError(
            f"{provider} failed: {why}. The user can check its key and URL."
        ) from error


def _key_variable(provider: str) -> str:
    return f"{provider.upper()}_API_KEY"


def _result(entry: Json) -> Json:
    def text(marked: str | None) -> str:
        return html.unescape(re.sub("</?strong>", "", marked or ""))

    snippet = entry.get("description") or entry.get("content")
    return {"title": text(entry.get("title")), "url": entry["url"], "snippet": text(snippet)}
