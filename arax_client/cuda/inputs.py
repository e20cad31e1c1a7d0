"""What a build reads besides its source. A cached result stands for as long as none of it changes."""

import os

import msgspec

from arax_client.cuda.cache import digest


class Inputs(msgspec.Struct):
    # Every place where a header was looked for, and the digest of what was there. Paths may be relative.
    headers: dict[bytes, bytes | None] = {}
    # The compiler and its own headers, by size and time: learning their versions would take loading them.
    tools: dict[bytes, tuple[int, int] | None] = {}
    complete: bool = True  # False when a macro names a header, which only the compiler can follow

    def read_header(self, path: str) -> bytes | None:
        data = _contents(os.fsencode(path))
        self.headers[os.fsencode(path)] = None if data is None else digest(data)
        return data

    def add_tool(self, path: str) -> None:
        self.tools[os.fsencode(path)] = _stamp(os.fsencode(path))

    def same_headers(self) -> bool:
        for path, expected in self.headers.items():
            data = _contents(path)
            if (None if data is None else digest(data)) != expected:
                return False
        return self.complete

    def same_tools(self) -> bool:
        return all(_stamp(path) == expected for path, expected in self.tools.items())


def decode(data: bytes) -> str:
    """A text file as any editor may have saved it."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return normalised(data.decode("utf-16", "replace"))
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        return normalised(data.decode())
    except UnicodeDecodeError:
        return normalised(data.decode("latin-1"))


def normalised(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _contents(path: bytes) -> bytes | None:
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def _stamp(path: bytes) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
