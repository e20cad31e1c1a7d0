"""Devices: one small interface (`backend`), one module per backend, and the worker that drives them.

They speak in ids and byte ranges (`commands`), so a worker runs as well in a helper process as in the engine.
A backend's library is imported only when it is used. May import `registry` and `transport`.
"""
