"""Source and binaries in, PTX and signatures out. No server."""

import importlib.util
import os
import random
import re
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import lz4.block
import pytest
import zstandard

from arax_client import CompileError
from arax_client.cuda import build, cache, compile_source, loading, nvrtc, read_fatbin, read_file, read_ptx
from arax_client.cuda.binaries import units_of_file
from arax_client.cuda.signatures import annotated, describe
from arax_client.signature import Extent, Layout, Signature, check_buffers
from tests import nvcc

SAXPY = """extern "C" __global__ void saxpy(int n, float a, const float* __restrict__ x, float* y) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
PROGRAM = (
    SAXPY
    + """static __device__ int counter;
namespace ns { template <class T> __global__ void scale(T* x, T k) { *x *= k * counter++; } }
int main() { ns::scale<<<1, 1>>>((double*)0, 2.0); }
"""
)
HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n"
PTX = (
    HEADER
    + """.global .align 4 .f32 grid[2][3]; // a comment with a { in it
.const .align 4 .b8 table[] = {1, 2, 3, 4}, other[8];
.extern .global .u32 elsewhere;
.global .b8 $str[2] = {65, 0};
/* .entry hidden() {} */
.visible .entry plain(.param .u64 .ptr .global .align 8 p, .param .b32 n, .param .f32 a,
    .param .align 4 .b8 s[12]) .maxntid 32, 1, 1
{ { ret; } }
"""
)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "_remembered", {})
    return tmp_path / "cache" / "arax"


@pytest.fixture
def runs(monkeypatch):
    """The architecture of each run of NVRTC."""
    seen, run = [], nvrtc.Nvrtc.run

    def counted(self, code, architecture, expressions):
        seen.append(architecture)
        return run(self, code, architecture, expressions)

    monkeypatch.setattr(nvrtc.Nvrtc, "run", counted)
    return seen


@pytest.fixture(scope="module")
def program_object(tmp_path_factory):
    return nvcc.nvcc(PROGRAM, tmp_path_factory.mktemp("built") / "program.o", "-c")


def summary(entry):
    return [(each.name, each.kind, each.dtype, each.lanes) for each in entry.parameters]


def fatbin(*entries):
    """Each entry is an architecture, its PTX, and how to compress it."""
    body = b""
    for architecture, text, flags in entries:
        raw = text.encode() + b"\0"
        data = {
            0: raw,
            0x2000: lz4.block.compress(raw, store_size=False),
            0x8000: zstandard.compress(raw),
        }[flags]
        body += struct.pack("<H2xIQI8xI8xQ8xQ", 1, 64, len(data), len(data), architecture, flags, len(raw))
        body += data
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def test_a_c_kernel_gets_its_names_and_types_from_one_run(runs):
    image = compile_source("__constant__ float weights[4][25];\n" + SAXPY)
    assert summary(image.entry("saxpy")) == [
        ("n", "scalar", "i4", 1),
        ("a", "scalar", "f4", 1),
        ("x", "buffer", "f4", 1),
        ("y", "buffer", "f4", 1),
    ]
    assert str(image.entry("saxpy")) == "saxpy(int, float, const float*, float*)"
    assert (image.variable("weights").dtype, image.variable("weights").shape) == ("f4", (4, 25))
    assert runs == ["75"]


VALUES = {
    "bool": ("b1", 1), "size_t": ("u8", 1), "signed char": ("i1", 1), "__half": ("f2", 1),
    "float3": ("f4", 3), "cuComplex": ("f4", 2), "ulonglong2": ("u8", 2), "dim3": ("u4", 3),
    "Small": ("u1", 1), "Signed": ("i8", 1), "Padded": ("V16", 1), "Empty": ("V1", 1), "__int128": ("V16", 1),
}  # fmt: skip
TYPES = """#include <cuda_fp16.h>
#include <cuComplex.h>
enum class Small : unsigned char { a }; enum Signed : long { b };
struct Padded { char c; double d; }; struct Empty {};
"""


@pytest.mark.parametrize("linkage", ['extern "C"', ""])
def test_values(linkage):
    code = f"{TYPES}{linkage} __global__ void k({', '.join(VALUES)}) {{}}"
    entry = compile_source(code, ["--device-int128"]).entry("k")
    assert summary(entry) == [(f"arg{i}", "scalar", *value) for i, value in enumerate(VALUES.values())]


@pytest.mark.parametrize(
    ("declaration", "accepted", "offset", "refused"),
    [
        ("cuDoubleComplex* p", "c16", 16, "c8"),
        ("double3* p", "f8", 8, "f4"),
        ("float4* p", "f4", 16, "i4"),
        ("const __half* p", "f2", 2, "f4"),
        ("float (*p)[4]", "f4", 4, "f8"),
        ("volatile int& p", "u4", 4, "f4"),
        ("float** p", "u8", 8, None),
        ("Padded p[]", "V16", 16, None),
        ("void* p", "i1", 1, None),
    ],
)
def test_pointers_take_the_right_buffers(declaration, accepted, offset, refused):
    entry = compile_source(f'{TYPES}extern "C" __global__ void k({declaration}) {{}}').entry("k")
    signature = Signature("k", entry.parameters, max_block=1024)
    assert summary(entry)[0][:2] == ("p", "buffer")
    check_buffers(signature, [Extent(1, offset, Layout(accepted, (4,), False))])
    if refused:
        with pytest.raises(TypeError, match="argument 'p'"):
            check_buffers(signature, [Extent(1, 0, Layout(refused, (4,), False))])


AWKWARD = """
#define MAKE(T) extern "C" __global__ void fill_##T(T* out) {}
MAKE(float)
#if 0
extern "C" __global__ void absent(int n) {}
__device__ int missing;
#endif
namespace a { namespace b { extern "C" { __global__ void __launch_bounds__(64) inner(short s) {} } } }
static __global__ void hidden(long count) {}
namespace { __global__ void nameless(char c) {} __device__ float2 pairs[3]; }
__global__ void twice(int* whole) { *whole = pairs[*whole].x++; }
__global__ void twice(float* real) {}
template <class T> struct Traits { typedef T* pointer; };
template <class T> __global__ void scale(typename Traits<T>::pointer x, T k = 1) {}
// the last line has no end \\"""


@pytest.mark.parametrize("options", [(), ("-G",), ("-lineinfo",), ("-dc",), ("-std=c++11",)])
def test_probes_handle_awkward_code_and_leave_no_trace(options, tmp_path):
    image = compile_source(AWKWARD, options, ["scale< float >"])
    assert summary(image.entry("fill_float")) == [("arg0", "buffer", "f4", 1)]
    assert summary(image.entry("inner")) == [("s", "scalar", "i2", 1)]
    assert summary(image.entry("hidden")) == [("count", "scalar", "i8", 1)]
    assert summary(image.entry("nameless")) == [("c", "scalar", "i1", 1)]
    assert summary(image.entry("twice(float *)")) == [("real", "buffer", "f4", 1)]
    assert summary(image.entry("scale< float >")) == [("x", "buffer", "f4", 1), ("k", "scalar", "f4", 1)]
    assert image.entry("scale") == image.entry("scale<float>")
    assert image.variable("pairs").shape == (3, 2)
    assert not re.search(r"__arax|\.debug_", image.units[0] + image.log)
    (tmp_path / "k.ptx").write_text(image.units[0])
    nvcc.run("ptxas", "-c", "-arch=sm_75", "k.ptx", cwd=tmp_path)


def test_a_wrong_name_lists_the_choices():
    image = compile_source(AWKWARD)
    with pytest.raises(CompileError, match=r"(?s)any of.*twice\(int\*\).*twice\(float\*\)"):
        image.entry("twice")
    with pytest.raises(CompileError, match=r"(?s)no kernel.*fill_float.*name_expressions"):
        image.entry("scale<int>")
    with pytest.raises(CompileError, match=r"(?s)no variable.*pairs"):
        image.variable("missing")


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        (SAXPY.replace("x[i]", "z[i]"), (), r'my file\.cu\(3\): error: identifier "z"'),
        (SAXPY.rstrip("}\n"), (), r'expected a "}"'),
        (SAXPY, ("--nonsense",), "nonsense"),
        (SAXPY, ("-arch=fast",), "compute_80"),
        (SAXPY, ("-I",), "needs a value"),
        (SAXPY + "\0", (), "NUL"),
        ('#include "absent.h"', (), "absent.h"),
    ],
)
def test_errors_are_the_users_own(code, options, message):
    with pytest.raises(CompileError, match=message) as caught:
        compile_source(code, options, filename="my file.cu")
    assert "__arax" not in str(caught.value)


@pytest.mark.parametrize(
    ("body", "options", "target"),
    [
        ("*x = 1;", (), "sm_75"),
        ("*x = __reduce_add_sync(~0u, *x);", (), "sm_80"),
        ('asm volatile("cp.async.wait_all;");', (), "sm_80"),
        ("*x = __clusterDimIsSpecified();", (), "sm_90"),
        ("*x = 1;", ("-arch=sm_86",), "sm_86"),
        ("*x = 1;", ("--gpu-architecture", "compute_89"), "sm_89"),
    ],
)
def test_the_target_is_the_oldest_that_will_do(body, options, target):
    assert (
        f".target {target}\n" in compile_source(f"__global__ void k(int* x) {{ {body} }}", options).units[0]
    )


def test_options():
    assert ".ftz" not in compile_source(SAXPY).units[0]
    assert ".ftz" in compile_source(SAXPY, ["--use_fast_math", "-O3"]).units[0]
    image = compile_source(
        "__global__ void k(A a, B b) {}", ["-D", "A=unsigned int", "--define-macro=B=bool"]
    )
    assert str(image.entry("k")) == "k(unsigned int, bool)"
    with pytest.raises(TypeError, match="sequence of strings"):
        compile_source(SAXPY, "-G")


def test_common_headers_and_functions_without_device():
    names = "stdio.h stdlib.h stdint.h cstdint math.h cmath assert.h float.h limits.h cuda_runtime.h cuda.h"
    code = "".join(f"#include <{name}>\n" for name in [*names.split(), "cuda_bf16.h"])
    code += """float twice(float x) { return 2 * x; }
    __global__ void k(float* x, std::int64_t n, uint8_t m) {
        assert(n < INT_MAX); printf("%d", m);
        x[0] = twice(std::sqrt(x[0])) * M_PI; x[1] = FLT_MAX; x[2] = INFINITY;
    }"""
    image = compile_source(code)
    assert [each.dtype for each in image.entry("k").parameters] == ["f4", "i8", "u1"]
    assert re.search("2139095040|0f7F800000", image.units[0])


def test_cudas_cxx_libraries():
    code = """#include <cooperative_groups.h>
    #include <cub/warp/warp_reduce.cuh>
    #include <cuda/std/complex>
    __global__ void k(cuda::std::complex<double> z, cuda::std::complex<float>* out) {}"""
    image = compile_source(code)
    assert summary(image.entry("k")) == [("z", "scalar", "c16", 1), ("out", "buffer", "f4", 2)]
    assert image.variables == []


def test_cupys_header(monkeypatch):
    code = "#include <cupy/complex.cuh>\ntemplate <class T> __global__ void k(T z) {}"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", None)
        with pytest.raises(CompileError, match="comes with CuPy"):
            compile_source(code)
    if importlib.util.find_spec("cupy"):
        image = compile_source(code, (), ["k<complex<float>>"])
        assert summary(image.entry("k<complex<float>>")) == [("z", "scalar", "c8", 1)]


def test_without_nvrtc(monkeypatch):
    from cuda import pathfinder

    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    with pytest.raises(CompileError, match=re.escape('pip install ".[nvrtc]"')):
        compile_source(SAXPY)


def test_untidy_files_give_the_same_result(tmp_path):
    images = []
    for name, encode in [
        ("clean", str.encode),
        ("with spaces", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("latin", lambda text: text.encode("latin-1")),
    ]:
        (tmp_path / name / "more").mkdir(parents=True)
        (tmp_path / name / "more" / "a.h").write_bytes(encode("// café\n#define REAL \\\n float\n"))
        (tmp_path / name / "k.cu").write_bytes(
            encode("#include <a.h> // é\n" + SAXPY.replace("float", "REAL"))
        )
        images.append(read_file(tmp_path / name / "k.cu", ["-Imore"]))
    assert images[0] == images[1] == images[2]


def test_host_code_goes_to_nvcc(tmp_path, monkeypatch):
    path = tmp_path / "a, b $c" / "program.cu"
    path.parent.mkdir()
    path.with_name("real.h").write_text("typedef TYPE real;")
    path.write_text('#include "real.h"\n#include <vector>\n' + PROGRAM)
    image = read_file(path, ["-DTYPE=float"], ["ns::scale<real>"])
    assert summary(image.entry("ns::scale<real>")) == [("x", "buffer", "f4", 1), ("k", "scalar", "f4", 1)]
    assert str(image.entry("saxpy")) == "saxpy(int, float, const float*, float*)"
    assert "__arax" not in image.units[0]
    path.write_text("int main() {\n  return oops;\n}")
    with pytest.raises(CompileError, match=re.escape(f"{path}(2): error")):
        read_file(path, ["-arch=sm_75"])
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    with pytest.raises(CompileError, match="no nvcc was found"):
        compile_source(PROGRAM)


def test_a_hit_keeps_the_warnings_and_loads_no_compiler():
    code = "__global__ void k() { int unused; }"
    assert "never referenced" in compile_source(code).log
    assert compile_source(code) is compile_source(code)
    script = f"""import sys; from arax_client.cuda import compile_source
assert "never referenced" in compile_source({code!r}).log
assert not {{"cuda.pathfinder", "elftools", "zstandard", "lz4"}} & set(sys.modules)
assert "nvrtc" not in open("/proc/self/maps").read()"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("include", ['#include "outer.h"', '#define NAME "outer.h"\n#include NAME'])
def test_a_changed_header_is_a_miss(include, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "far").mkdir()
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    for path, real in [("far/inner.h", "float"), ("far/inner.h", "short"), ("inner.h", "double")]:
        (tmp_path / path).write_text(f"typedef {real} real;")
        image = compile_source(f"{include}\n__global__ void k(real x) {{}}", ["-I far"])
        assert str(image.entry("k")) == f"k({real})"


def test_a_damaged_or_unwritable_cache_is_a_miss(cache_folder, runs, monkeypatch):
    first = compile_source(SAXPY)
    (file,) = cache_folder.glob("cuda/*/*")
    file.write_bytes(file.read_bytes().replace(b"saxpy", b"daxpy"))
    for home in (cache_folder.parent, cache_folder.parent, file):
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        loading._remembered.clear()
        assert compile_source(SAXPY) == first
    assert len(runs) == 3


def test_the_cache_is_bounded(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    store = cache.DiskCache("test")
    for number in range(300):
        store.put(f"../{number}", os.urandom(10_000))
    assert sum(file.stat().st_size for file in cache_folder.glob("test/*/*")) <= 1 << 20
    assert len(store.get("../299")) == 10_000
    assert store.get("../0") is None


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        images = pool.map(lambda n: compile_source(SAXPY.replace("saxpy", f"k{n % 4}")), range(8))
    assert [image.entries[0].name for image in images] == ["k0", "k1", "k2", "k3"] * 2


def test_ptx_alone():
    image = read_ptx("\ufeff" + PTX.replace("\n", "\r\n"))
    (entry,) = image.entries
    assert not entry.typed
    assert [(each.kind, each.dtype) for each in entry.parameters] == [
        ("scalar", dtype) for dtype in ("u8", "u4", "f4", "V12")
    ]
    assert str(entry) == "plain(.u64, .b32, .f32, .b8[12])"
    assert [(each.name, each.dtype, each.shape) for each in image.variables] == [
        ("grid", "f4", (2, 3)),
        ("table", "u1", (4,)),
        ("other", "u1", (8,)),
    ]


def test_a_symbol_that_hides_a_type_is_untyped():
    image = compile_source(AWKWARD, (), ["scale<float>"])
    assert not read_ptx(image.units[0]).entry("scale<float>").typed
    assert read_ptx(image.units[0]).entry("hidden").typed


def test_signatures_travel_in_comments_and_are_checked():
    image = compile_source(AWKWARD, (), ["scale< float >"])
    text = annotated(image, 0)
    again = read_ptx(text)
    assert (again.entries, again.variables) == (image.entries, image.variables)
    assert again.entry("scale< float >") == image.entry("scale")
    for old, new in [('"i2"', '"i4"'), ('"i2"', '"T"'), ("[3, 2]", "[3, 3]"), ('{"symbol', "{symbol")]:
        with pytest.raises(CompileError, match="comment"):
            read_ptx(text.replace(old, new))


def test_objects_archives_and_executables(program_object, tmp_path):
    other = nvcc.nvcc("__global__ void other(char c) {}", tmp_path / "other.o", "-dc")
    nvcc.run("nvcc", "-lib", program_object, other, "-o", tmp_path / "both.a")
    nvcc.run("nvcc", f"-L{nvcc.CUDA / 'lib'}", program_object, "-o", tmp_path / "program")
    for path in (program_object, tmp_path / "program", tmp_path / "both.a"):
        image = read_file(path)
        assert not image.entry("saxpy").typed
        assert str(image.entry("scale")) == "ns::scale<double>(double*, double)"
        assert (image.variable("counter").shape, image.log) == ((), "")
    assert (len(image.units), image.entry("other").unit) == (2, 1)


def test_fatbins(tmp_path):
    targets = [f"-gencode=arch=compute_{number},code=compute_{number}" for number in (80, 75)]
    made = nvcc.nvcc(SAXPY, tmp_path / "k.fatbin", "-fatbin", "--compress-mode=speed", *targets).read_bytes()
    image = read_fatbin(made + bytes(8) + fatbin((90, "rubbish", 0), (75, PTX, 0x8000)))
    assert [entry.name for entry in image.entries] == ["saxpy", "plain"]
    assert ".target sm_75" in image.units[0]


def test_what_cannot_be_loaded_says_what_to_do(program_object, tmp_path):
    cubin = nvcc.nvcc(SAXPY, tmp_path / "k.cubin", "-cubin")
    no_ptx = nvcc.nvcc(SAXPY, tmp_path / "k.fatbin", "-fatbin", "-gencode=arch=compute_80,code=sm_80")
    for data, message in [
        (cubin.read_bytes(), "cubin.*-gencode arch=compute_75,code=compute_75"),
        (no_ptx.read_bytes(), "no PTX.*-gencode"),
        (program_object.read_bytes()[:3000], "truncated.*build it again"),
        (fatbin((75, PTX, 0))[:-9], "truncated"),
        (fatbin((75, " " * (25 << 20), 0x8000)), "limit of 24 MiB"),
        (PTX[:-5].encode(), "ends in the middle.*nvcc -ptx"),
        (PTX[: PTX.index(".param .f32")].encode(), "ends in the middle"),
        (SAXPY.encode(), r"name it \*\.cu"),
        (b"", "not PTX"),
    ]:
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(CompileError, match=f"bad: .*{message}"):
            read_file(tmp_path / "bad")
    with pytest.raises(CompileError, match="no CUDA kernels"):
        read_file(sys.executable)
    with pytest.raises(CompileError, match=r"absent\.cu: No such file"):
        read_file(tmp_path / "absent.cu")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        # A binary's tables lie at its two ends.
        at = rng.choice([rng.randrange(len(data) + 1), rng.randrange(100), -rng.randrange(1, 1500)])
        start = rng.randrange(len(data) + 1)
        pieces = [rng.randbytes(1), b"\xff" * 8, bytes(8), data[start : start + rng.randrange(40)], b"9" * 30]
        piece = rng.choice(pieces)
        data[at : at + rng.choice([len(piece)] * 6 + [0, 5, len(data)])] = piece
    return bytes(data)


def test_fuzzed_input_raises_only_compile_errors(program_object):
    elf = program_object.read_bytes()
    noted = annotated(compile_source(AWKWARD, ["-G"], ["scale<float>"]), 0)
    seeds = [
        elf,
        b"!<arch>\n" + b"a.o/".ljust(48) + str(len(elf)).encode().ljust(10) + b"`\n" + elf,
        PTX.encode(),
        noted.encode(),
        *(fatbin((75, PTX, flags)) for flags in (0, 0x2000, 0x8000)),
    ]
    rng = random.Random(3)
    rounds = 20_000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 200
    for seed in seeds:
        assert describe(*units_of_file(seed)).entries
        refused = 0
        for _ in range(rounds):
            try:
                describe(*units_of_file(mutated(seed, rng)))
            except CompileError:
                refused += 1
        assert refused


@pytest.mark.parametrize(
    "piece",
    [
        "/*",
        '"',
        "{",
        "{}",
        "(",
        " ",
        ".entry a(",
        ".section .debug_a {",
        ".visible ",
        ".global .u8 a[",
        ".file 1 ",
    ],
)
def test_reading_takes_linear_time(piece):
    started = time.process_time()
    for start in ("", ".entry k(.param ", ".global "):
        with pytest.raises(CompileError):
            read_ptx(f"{HEADER}{start}{piece * 50_000};x")
    assert time.process_time() - started < 3
