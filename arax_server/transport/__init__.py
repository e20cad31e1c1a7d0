"""Sockets and shared-memory rings: bytes in, typed messages out. Imports nothing else of the server."""
