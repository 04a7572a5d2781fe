"""This package runs kernels on another machine.

A gateway's own kernel is only the way in. It is sent this package, and runs a launcher there, so
that cells have the helpers, snapshots and sandbox that they have here.
"""
