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
_MOST, _SECONDS = 20, 30


def obstacle(settings: Settings) -> str | None:
    if not (provider := settings.search):
        return "No search is set up. The user can set `search` to brave, tavily or searxng."
    if provider not in _URLS:
        return None if settings.search_url else "Set search_url to SearXNG's /search page."
    return None if os.environ.get(key := _key(provider)) else f"Search needs a key. Set {key}."


async def search(settings: Settings, query: str, limit: int) -> list[Json]:
    import httpx2

    provider, limit = str(settings.search), min(max(limit, 1), _MOST)
    url, key = settings.search_url or _URLS[provider], os.environ.get(_key(provider), "").strip()
    request: dict[str, Any] = {"method": "GET", "params": {"q": query, "format": "json"}}
    if provider == "brave":
        request |= {
            "params": {"q": query, "count": limit},
            "headers": {"X-Subscription-Token": key},
        }
    elif provider == "tavily":
        body, headers = {"query": query, "max_results": limit}, {"Authorization": f"Bearer {key}"}
        request = {"method": "POST", "json": body, "headers": headers}
    try:
        async with httpx2.AsyncClient(timeout=_SECONDS) as client:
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


def _key(provider: str) -> str:
    return f"{provider.upper()}_API_KEY"


def _result(entry: Json) -> Json:
    def text(marked: str | None) -> str:
        return html.unescape(re.sub("</?strong>", "", marked or ""))

    snippet = entry.get("description") or entry.get("content")
    return {"title": text(entry.get("title")), "url": entry["url"], "snippet": text(snippet)}
