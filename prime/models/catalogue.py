"""Windows and prices from litellm's own table, read without the seconds that its import takes."""

import functools
import importlib.util
from pathlib import Path

import msgspec

from prime.core.events import Json
from prime.models.base import ModelProfile, Price


def profile(name: str) -> ModelProfile:
    """What is known of a hosted model that a gateway serves under its usual name."""
    entry = _table().get(name)
    return from_entry(msgspec.json.decode(entry)) if entry else ModelProfile()


def provider_of(name: str) -> str | None:
    entry = _table().get(name)
    return msgspec.json.decode(entry).get("litellm_provider") if entry else None


def from_entry(entry: Json) -> ModelProfile:
    read, written = entry.get("input_cost_per_token"), entry.get("output_cost_per_token")
    cached = entry.get("cache_read_input_token_cost")
    # litellm fills in 0 for prices that it does not know.
    more = (entry.get("cache_creation_input_token_cost") or read or 0) - (read or 0)
    price = (
        Price(read, written, read if cached is None else cached, more) if read and written else None
    )
    window, tools = entry.get("max_input_tokens"), entry.get("supports_function_calling")
    vision, longest = entry.get("supports_vision"), entry.get("max_output_tokens")
    return ModelProfile(window, tools, None, price, vision=vision, longest_reply=longest)


@functools.cache
def _table() -> dict[str, msgspec.Raw]:
    package = importlib.util.find_spec("litellm")
    assert package and package.origin
    file = Path(package.origin).with_name("model_prices_and_context_window_backup.json")
    return msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
