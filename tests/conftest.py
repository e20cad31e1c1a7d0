import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

import arax_client as arax
from tests.support import TESTS, Server, device_table, opencl_runtime, require_gpus

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=60, **_COMMON)
settings.register_profile("long", max_examples=2000, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_configure(config):
    os.environ["XDG_CACHE_HOME"] = str(config.rootpath / ".pytest_cache" / "builds")


@pytest.fixture(scope="session")
def main_server():
    """`shared` computes on the homes; `own1` and `own2` keep copies, as a GPU does; `pinned` is a helper."""
    config = (
        device_table("shared")
        + device_table("own1", zero_copy=False)
        + device_table("own2", zero_copy=False)
        + device_table("pinned", zero_copy=False, cores=[min(os.sched_getaffinity(0))])
    )
    with Server(config) as server:
        yield server


@pytest.fixture(scope="session")
def pocl_server():
    match = opencl_runtime("Portable Computing Language")
    with Server(
        device_table("pocl", match=match) + device_table("pocl-own", match=match, zero_copy=False)
    ) as server:
        yield server


@pytest.fixture(scope="session")
def cuda_server():
    require_gpus()
    with Server(device_table("cuda", "cuda", match=0) + device_table("cuda-twin", "cuda", match=0)) as server:
        yield server


@pytest.fixture(scope="session")
def mock_server():
    """The CUDA backend over a stand-in for CuPy. It tests our code, and proves nothing about a GPU."""
    opencl_runtime()
    config = device_table("mock", "cuda", match=0) + device_table("mock-twin", "cuda", match=1)
    with Server(config, {"PYTHONPATH": str(TESTS / "mock")}) as server:
        yield server


@contextlib.contextmanager
def _connected(server, **options):
    try:
        with server.connect(name="test", **options):
            try:
                yield
                assert arax.status()["engine_restarts"] == 0, server.log
            finally:
                server.tidy()
    finally:
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def server(main_server):
    """The shared server, with a connection of this test's own. A failure that it never saw fails it."""
    with _connected(main_server):
        yield main_server


@pytest.fixture(params=[True, False], ids=["rings", "zeromq"])
def either_carrier(request, main_server):
    with _connected(main_server, shared_memory=request.param):
        yield main_server


def _server_of(request, device):
    prefix = device.partition("-")[0]
    return request.getfixturevalue(f"{prefix if prefix in ('pocl', 'cuda', 'mock') else 'main'}_server")


def _on_device(request):
    with _connected(_server_of(request, request.param)), arax.Queue(device=request.param):
        yield request.param


_GPU = pytest.param("cuda", marks=pytest.mark.gpu)

# Each makes a queue on that device current, and gives the device's name.
device = pytest.fixture(params=["host", "shared", "own1", "pinned", "pocl", "pocl-own", "mock", _GPU])(
    _on_device
)
opencl_device = pytest.fixture(params=["shared", "own1", "pinned", "pocl", "pocl-own"])(_on_device)
# Those that run CUDA kernels: each compiler once, and then every way that memory is held.
each_compiler = pytest.fixture(params=["shared", "pocl", "mock", _GPU])(_on_device)
cuda_device = pytest.fixture(params=["shared", "own1", "pinned", "pocl", "mock", _GPU])(_on_device)


@pytest.fixture(
    params=[
        ("own1", "own2"),
        ("mock", "mock-twin"),
        pytest.param(("cuda", "cuda-twin"), marks=pytest.mark.gpu),
    ],
    ids="+".join,
)
def twins(request):
    """Queues on two devices that keep their own copies."""
    with _connected(_server_of(request, request.param[0])):
        yield [arax.Queue(device=name) for name in request.param]
