"""Where each buffer's valid copies are, the arenas that hold homes, and the ledger of current homes.

Knows nothing of queues or devices. May import `transport` for shared memory.
"""
