"""The trainer turns episodes into LoRA adapters."""
