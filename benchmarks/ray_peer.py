"""Times empty calls to a Ray actor. Ray contacts outside addresses, so it gets only a loopback network."""

import fcntl
import importlib.util
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_SIOCSIFFLAGS, _UP_AND_RUNNING = 0x8914, 0x41
_ISOLATED = ["unshare", "--map-root-user", "--net"]


def obstacle() -> str:
    if importlib.util.find_spec("ray") is None:
        return 'needs ".[bench]"'
    return "needs unshare" if subprocess.run(["env", *_ISOLATED, "true"]).returncode else ""


def seconds_per_call(calls: int) -> float:
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": home}
        output = subprocess.check_output(
            [*_ISOLATED, sys.executable, "-P", __file__, str(calls)], env=os.environ | settings, text=True
        )
    return float(output.split()[-1])


def _measure(calls: int) -> float:
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        sys.exit("this runs only through `python -m benchmarks`, which cuts it off from the network")
    with socket.socket() as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_AND_RUNNING))
    import ray

    class Actor:
        def noop(self) -> None:
            pass

    ray.init(
        include_dashboard=False, log_to_driver=False, logging_level="error", _temp_dir=os.environ["HOME"]
    )
    actor = ray.remote(Actor).remote()
    times = []
    for _ in range(5):
        start = time.perf_counter()
        ray.get([actor.noop.remote() for _ in range(calls)])
        times.append((time.perf_counter() - start) / calls)
    ray.shutdown()
    return sorted(times)[2]


if __name__ == "__main__":
    print(_measure(int(sys.argv[1])))
