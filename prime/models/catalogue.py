"""Windows and prices come from litellm's table, read without the seconds that its import takes."""

import functools
import importlib.util
from pathlib import Path

import msgspec

from prime.core.events import Json
from prime.models.base import ModelProfile, Price


def profile(name: str) -> ModelProfile:
    """Return what is known of a hosted model that a gateway serves under its usual name."""
    entry = _table().get(name)
    return from_entry(msgspec.json.decode(entry)) if entry else ModelProfile()


def provider_of(name: str) -> str | None:
    entry = _table().get(name)
    return msgspec.json.decode(entry).get("litellm_provider") if entry else None


def from_entry(entry: Json) -> ModelProfile:
    """Convert an entry of litellm's table to a profile."""
    input_price = entry.get("input_cost_per_token")
    output_price = entry.get("output_cost_per_token")
    cached_price = entry.get("cache_read_input_token_cost")
    price = None
    if input_price and output_price:  # litellm fills in 0 for prices that it does not know
        surcharge = (entry.get("cache_creation_input_token_cost") or input_price) - input_price
        price = Price(
            input_price,
            output_price,
            input_price if cached_price is None else cached_price,
            surcharge,
        )
    window = entry.get("max_input_tokens")
    tools = entry.get("supports_function_calling")
    vision = entry.get("supports_vision")
    longest = entry.get("max_output_tokens")
    return ModelProfile(window, tools, None, price, vision=vision, longest_reply=longest)


@functools.cache
def _table() -> dict[str, msgspec.Raw]:
    package = importlib.util.find_spec("litellm")
    assert package and package.origin
    file = Path(package.origin).with_name("model_prices_and_context_window_backup.json")
    return msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
