"""CUDA source or a binary in, PTX and signatures out. Knows nothing of the server or of connections.

`loading` is the way in, and all that a cache hit runs. On a miss, `build` compiles source, `binaries` unpacks
what nvcc made, and `ptx` and `signatures` describe the result.
"""

from arax_client.cuda.image import Entry, Image, Variable
from arax_client.cuda.loading import compile_source, read_fatbin, read_file, read_ptx

__all__ = ["Entry", "Image", "Variable", "compile_source", "read_fatbin", "read_file", "read_ptx"]
