"""Let the TUI and `prime run` use a `prime serve`, by its URL, in place of this home."""
