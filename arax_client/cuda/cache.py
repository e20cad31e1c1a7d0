"""A small store on disk, shared by a user's processes. Whatever goes wrong with it is only a miss."""

import contextlib
import os
import threading
from _blake2 import blake2b  # hashlib's own, without the milliseconds that loading OpenSSL takes

MAX_BYTES = 512 << 20

_SHARDS = 16  # by the first digit of a file's name, so that a write lists a sixteenth of the files
_DIGEST_BYTES = 20


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=_DIGEST_BYTES).digest()


class DiskCache:
    """Lives in `$XDG_CACHE_HOME/arax/<folder_name>`. Past MAX_BYTES, the least recently used values go."""

    def __init__(self, folder_name: str) -> None:
        self._folder_name = folder_name

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                checksum, data = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data if checksum == digest(data) else None

    def put(self, key: str, data: bytes) -> None:
        if len(data) > MAX_BYTES // _SHARDS:
            return
        path = self._path(key)
        shard = os.path.dirname(path)
        unfinished = f"{path}.{threading.get_native_id()}"
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(shard), 0o700, exist_ok=True)
            os.makedirs(shard, exist_ok=True)
            _make_room(shard, len(data))
            with open(unfinished, "wb") as file:
                file.writelines((digest(data), data))
            os.replace(unfinished, path)
        with contextlib.suppress(OSError):
            os.unlink(unfinished)

    def _path(self, key: str) -> str:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        name = digest(key.encode(errors="surrogatepass")).hex()
        return os.path.join(home, "arax", self._folder_name, name[0], name)


def _make_room(shard: str, needed: int) -> None:
    files = []
    for entry in list(os.scandir(shard)):
        with contextlib.suppress(FileNotFoundError):  # another process is at the same job
            status = entry.stat()
            files.append((status.st_mtime_ns, max(status.st_size, status.st_blksize), entry.path))
    for _, size, path in sorted(files, reverse=True):
        needed += size
        if needed > MAX_BYTES // _SHARDS:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
