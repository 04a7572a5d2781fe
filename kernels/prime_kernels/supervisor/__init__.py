"""The supervisor is a process just outside a Linux sandbox that sees each write made in it.

It starts without site-packages, so it imports only the standard library.
"""
