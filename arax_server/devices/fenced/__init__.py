"""Runs CUDA kernels under the fence, for both the CUDA and the OpenCL backend.

`compiler` builds a variant of a kernel in a process of its own, which `builds` drives and caches. `program`
picks the variant that one of the `proofs` allows, `launch` binds its arguments, and `watch` reads its report.
`target` says what a backend must supply.
"""
