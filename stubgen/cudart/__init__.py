"""The stand-in CUDA runtime behind `arax run`.

`starting` is the way in. Unless it remembers the program, `inspection` checks that the server can serve it,
`toolkit` reads CUDA's headers, and `building` compiles the stubs that `c_text` writes. Inside the program,
those stubs call `runtime`, which holds all the logic.
"""


class CannotRun(ValueError):
    """The program cannot run through Arax. The message says why, and what to do."""
