"""Evolution searches for a better variant of the harness, and promotes it if it passes the gate."""
