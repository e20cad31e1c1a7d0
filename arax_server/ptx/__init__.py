"""PTX in; text and facts out. Knows nothing of the server, and believes nothing about its input.

parser -> inlining -> layout -> ssa -> pointers     one kernel as one graph: `kernel.analyse`
slicing -> prover                                   which accesses and loops are safe in one launch
fence -> to_ptx | opencl                            the rest are checked, and the kernel is written out
"""
