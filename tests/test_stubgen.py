"""`arax stubgen`, and the modules that it writes."""

import importlib.util
import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import arax_client as arax
from arax_cli.main import main
from arax_client.cuda import read_file
from tests import nvcc
from tests.support import TESTS, Server, device_table

SAXPY = """extern "C" __global__ void saxpy(int n, float a, const float* x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
PARTICLES = """#include <cuda_fp16.h>
#include "base.h"
typedef struct { char tag; double matrix[2][3]; float3 at; int bits : 3; union { int i; float f; }; } Inner;
struct Particle : Base { Inner inner; __half h; char padding[300]; Particle* next; bool last; };
__constant__ float weights[4];
__device__ Base bases[3];
__global__ void weigh(Particle p, const Particle* others, double* out) {
    *out = p.inner.matrix[1][2] * weights[1] + p.last + others[1].inner.at.z + bases[2].mass;
}
namespace ns { template <class T> __global__ void scale(T* x, T k) { x[threadIdx.x] *= k * FACTOR; } }
"""
AWKWARD = f"""
__global__ void pass(int lambda, int grid, int grid_, int, float2 args, int l, int kernel, int _module) {{}}
__global__ void twice(int* whole) {{}}
__global__ void twice(float* real) {{}}
__global__ void np() {{}}
__global__ void axpy(float* x) {{ *x = 7; }}
__global__ void {"long" * 30}(int {"name" * 30}) {{}}
#define MAKE(T) extern "C" __global__ void fill_##T(T* out) {{}}
MAKE(float)
"""
ODD_NAME = '2 """\\N é.cu'


def stubgen(*words):
    return main(["stubgen", *map(str, words)])


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def parameters(function):
    return list(inspect.signature(function).parameters)[2:-1]


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    (folder / "include").mkdir()
    (folder / "include" / "base.h").write_text("struct Base { short mass; };")
    sources = {"saxpy.cu": SAXPY, "particles.cu": PARTICLES, ODD_NAME: AWKWARD}
    for name, text in sources.items():
        (folder / name).write_text(text)
    objects = [
        nvcc.nvcc(SAXPY, folder / "first.o", "-c"),
        nvcc.nvcc("__global__ void second(double* x, short n) { *x = n; }", folder / "second.o", "-c"),
    ]
    nvcc.run("nvcc", "-lib", *objects, "-o", folder / "queue.a")
    inputs = [folder / name for name in [*sources, "queue.a"]]
    options = ["-I", folder / "include", "-DFACTOR=2", "-t", "ns::scale<float>", "-t", "ns::scale<long>"]
    assert stubgen(*inputs, *options, "-o", folder / "out") == 0
    return folder / "out"


def test_the_files(stubs):
    modules = ["cuda_2_N_e", "particles", "saxpy"]
    expected = {f"{name}.{suffix}" for name in modules for suffix in ("py", "ptx")}
    expected |= {"queue_.py", "queue_.0.ptx", "queue_.1.ptx"}
    for folder in (stubs, stubs / "server"):
        assert {file.name for file in folder.glob("*.*")} == expected
    assert str(read_file(stubs / "saxpy.ptx").entry("saxpy")) == "saxpy(int, float, const float*, float*)"
    nvcc.run("ptxas", "-arch=sm_75", "particles.ptx", "-o", "../particles.cubin", cwd=stubs)


@pytest.mark.parametrize("config", [["--isolated"], ["--config", TESTS.parent / "pyproject.toml"]])
@pytest.mark.parametrize("command", [["check"], ["format", "--diff"]])
def test_they_pass_ruff(stubs, command, config):
    pytest.importorskip("ruff")
    words = [sys.executable, "-m", "ruff", *command, "--no-cache", *config, stubs]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_they_pass_mypy_which_then_finds_a_wrong_call(stubs, tmp_path):
    if not importlib.util.find_spec("mypy"):
        pytest.skip("needs mypy")
    for file in [*stubs.glob("*.py"), *stubs.glob("server/*.py")]:
        prefix = "server_" * (file.parent.name == "server")
        (tmp_path / f"{prefix}{file.name}").write_text(file.read_text())
    (tmp_path / "caller.py").write_text("import saxpy\nsaxpy.saxpy((1,), 32, 1.5, 2.0, None, None)\n")
    words = [sys.executable, "-m", "mypy", "--follow-imports=silent", *tmp_path.glob("*.py")]
    done = subprocess.run(words, capture_output=True, text=True, cwd=TESTS.parent)
    errors = [line for line in done.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 1, done.stdout + done.stderr
    assert 'caller.py:2: error: Argument 3 to "saxpy"' in errors[0]


def test_importing_neither_connects_nor_compiles(stubs):
    script = f"""import os, sys
os.environ["ARAX_ADDRESS"] = {f"ipc://{stubs}/nobody"!r}
sys.path.insert(0, {str(stubs)!r})
import saxpy, particles, queue_
assert "cuda.pathfinder" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_names(stubs):
    assert parameters(load(stubs / "saxpy.py").saxpy) == ["n", "a", "x", "y"]
    assert parameters(load(stubs / "queue_.py").second) == ["arg0", "arg1"]
    odd = load(stubs / "cuda_2_N_e.py")
    assert parameters(odd.pass_) == ["lambda_", "grid_", "grid_2", "arg3", "args", "l", "kernel", "module"]
    assert (parameters(odd.twice_int_ptr), parameters(odd.twice_float_ptr)) == (["whole"], ["real"])
    assert (parameters(odd.np_), parameters(odd.fill_float)) == ([], ["out"])


def test_structs_have_the_compilers_layout(stubs):
    module = load(stubs / "particles.py")

    def offsets(dtype):
        return {name: field[1] for name, field in dtype.fields.items()}

    assert offsets(module.Inner) == {"tag": 0, "matrix": 8, "at": 56, "i": 72, "f": 72}
    assert offsets(module.Particle) == {
        "mass": 0,
        "inner": 8,
        "h": 88,
        "padding": 90,
        "next": 392,
        "last": 400,
    }
    assert (module.Inner.itemsize, module.Particle.itemsize) == (80, 408)
    assert module.Particle["inner"]["matrix"] == np.dtype(("f8", (2, 3)))
    assert (module.Particle["h"], module.Particle["last"]) == (np.float16, np.bool_)


def test_client_stubs_run(stubs, server):
    x, y = arax.arange(100, dtype=np.float32), arax.ones(100, np.float32)
    load(stubs / "saxpy.py").saxpy((4,), (32,), 100, 2, x, y)
    binary = load(stubs / "queue_.py")
    binary.saxpy(4, 32, 100, 3.0, x, y)
    assert y.get().tolist() == [1 + 5 * i for i in range(100)]
    out = arax.zeros(1, np.float64)
    binary.second(1, 1, out, -3)
    assert out.item() == -3
    with pytest.raises(TypeError, match="argument 'y'"):
        load(stubs / "saxpy.py").saxpy(1, 1, 1, 2.0, x, out)


def test_structs_variables_and_templates_run(stubs, server):
    module = load(stubs / "particles.py")
    particles = np.zeros(2, module.Particle)
    particles["inner"]["matrix"][0, 1, 2], particles["inner"]["at"][1, 2], particles["last"][0] = (
        10,
        200,
        True,
    )
    module.weights().set(np.float32([0, 3, 0, 0]))
    module.bases().set(np.array([(0,), (0,), (4000,)], module.Base))
    out = arax.zeros(1, np.float64)
    module.weigh(1, 1, particles[0], arax.asarray(particles), out)
    assert out.item() == 4231
    numbers = arax.arange(4, dtype=np.int64)
    module.ns_scale_long(1, 4, x=numbers, k=5)
    assert numbers.get().tolist() == [0, 10, 20, 30]


def test_server_stubs_run(stubs):
    config = f"{device_table('cpu')}[kernels]\nfolders = [{json.dumps(str(stubs / 'server'))}]"
    with Server(config) as server, server.connect():
        x, y = arax.arange(100, dtype=np.float32), arax.ones(100, np.float32)
        arax.kernel("saxpy")((4,), (32,), 100, 2.0, x, y)
        arax.kernel("axpy")(1.0, x, y)
        arax.kernel("cuda_2_N_e_axpy")(1, 1, y)
        assert y.get().tolist() == [7] + [1 + 3 * i for i in range(1, 100)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.cu"], "cannot read absent.cu"),
        (["k.cu", "broken.cu"], "broken.cu(2): error"),
        (["template.cu"], "-t 'scale<float>'"),
        (["k.cu", "-t", "other<int>"], "has the template other<int>"),
        (["k.cu", "k.ptx"], "would both give k.py"),
        (["k.cu", "-o", "."], "k.py was not made by arax stubgen"),
        (["k.cu", "-o", "k.py"], "cannot use k.py"),
    ],
)
def test_mistakes_write_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = {
        "k.cu": SAXPY,
        "k.py": "mine = 1",
        "broken.cu": "\n__global__ void k() { oops; }",
        "template.cu": "template <class T> __global__ void k(T) {}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert stubgen("-o", "out", *words) == 1
    assert message in capsys.readouterr().err
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


def test_running_again_replaces_its_own_files(tmp_path):
    for name in ("first", "second"):
        (tmp_path / "k.cu").write_text(SAXPY.replace("saxpy", name))
        assert stubgen(tmp_path / "k.cu", "-o", tmp_path) == 0
        assert [entry.name for entry in read_file(tmp_path / "k.ptx").entries] == [name]
