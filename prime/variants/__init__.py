"""The archive of variants: their files, their evidence, and which one is active."""
