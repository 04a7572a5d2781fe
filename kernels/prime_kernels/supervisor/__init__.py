"""The process that runs just outside a Linux sandbox, and sees each write that is made in it.

It starts without site-packages, so it imports only the standard library.
"""
