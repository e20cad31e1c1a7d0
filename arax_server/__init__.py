"""The server: a supervisor, the engine that it runs, and the engine's helper processes.

Imports `arax_client` for the protocol. A task goes transport -> session -> scheduling -> devices, and back.
"""
