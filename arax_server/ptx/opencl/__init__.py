"""Translates a fenced kernel to OpenCL C. A CUDA thread is a work-item, and a block a work-group.

`writer` puts together each instruction's C (`integers`, `floats`, `memory`, `meetings`) and the control flow
(`control`, guided by `divergence`). `prelude.cl` has the functions that these call.
"""
