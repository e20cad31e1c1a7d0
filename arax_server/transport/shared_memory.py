"""Memory that is shared with processes we do not trust."""

import fcntl
import mmap
import os


def create_shared(label: str, nbytes: int) -> tuple[int, mmap.mmap]:
    """A descriptor and a mapping of zeroed memory. Nobody can shrink it, so nobody gets SIGBUS."""
    descriptor = os.memfd_create(f"arax-{label}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, nbytes)
        fcntl.fcntl(
            descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        )
        return descriptor, mmap.mmap(descriptor, nbytes)
    except OSError:
        os.close(descriptor)
        raise
