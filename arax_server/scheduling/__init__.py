"""Queues, dependencies and placement. Events in, commands out; no sockets, no devices, no clock of its own.

`model` has the nouns and `scheduler` the path of a task. May import `memory`, the command types of `devices`,
and `registry`.
"""
