"""A client's own OpenCL C: its arguments, its errors, and its crashes."""

import concurrent.futures
import os
import signal

import numpy as np
import pytest

import arax_client as arax
from tests.support import Server, arenas_of, device_table, eventually, is_alive

SOURCE = """
typedef float real;
typedef struct { float scale; int shift; } Rule;
kernel void saxpy(uint n, float a, global const float *x, global float *y) {
    size_t i = get_global_id(0);
    if (i < n) y[i] = x ? a * x[i] + y[i] : a;
}
kernel void values(char c, ulong big, double d, real r, float3 v, Rule rule, global double *out) {
    out[0] = c; out[1] = big; out[2] = d; out[3] = r; out[4] = v.z; out[5] = rule.scale + rule.shift;
}
kernel void loose(global void *a, global char *b, global float4 *c, global Rule *d, global real *e) {}
kernel void reverse(global int *x, local int *tile) {
    int i = get_local_id(0);
    tile[i] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[get_global_id(0)] = tile[get_local_size(0) - 1 - i];
}
kernel void where(global int *out) {
    size_t row = get_global_id(2) * get_global_size(1) + get_global_id(1);
    size_t i = row * get_global_size(0) + get_global_id(0);
    out[i] = get_group_id(0) + 10 * get_group_id(1) + 100 * get_group_id(2);
}
kernel void poke(global int *x, long i) { x[i] += 1; }
kernel void forever(volatile global int *x) { while (x[0] == 0); }
"""
RULE = np.dtype([("scale", "f4"), ("shift", "i4")])
WILD = 1 << 44


def own(name):
    return arax.OpenCLKernel(SOURCE, name)


def floats(size=4):
    return arax.ones(size, np.float32)


def test_a_launch(opencl_device):
    x, y = arax.arange(1000, dtype=np.float32), floats(1000)
    task = own("saxpy")((4,), (256,), (1000, 2.0, x, y))
    assert np.array_equal(y.get(), 2 * np.arange(1000) + 1)
    task.wait()
    assert task.device == opencl_device
    assert "host" in x.locations
    own("saxpy")(1, 2, (np.int64(2), 7, None, y[3:]))
    own("saxpy")((0,), (256,), (1000, 2.0, x, y))
    own("saxpy")(1, 1, (0, 2.0, x[:0], floats(0))).wait()
    assert y[:6].get().tolist() == [1, 3, 5, 7, 7, 11]


def test_scalars_are_converted_by_the_signature(opencl_device):
    out = arax.zeros(6)
    own("values")(1, 1, (-3, 1 << 63, 0.1, 2, (1, 2, 3.5), np.array((0.5, 4), RULE), out))
    assert out.get().tolist() == [-3, 2.0**63, 0.1, 2, 3.5, 4.5]


def test_local_memory_and_three_dimensions(opencl_device):
    x, out = arax.arange(8, dtype=np.int32), arax.zeros((4, 3, 4), np.int32)
    own("reverse")(2, 4, (x, arax.LocalMemory(16)))
    own("where")((2, 3, 2), (2, 1, 2), (out,))
    z, y, column = np.indices(out.shape)
    assert x.get().tolist() == [3, 2, 1, 0, 7, 6, 5, 4]
    assert np.array_equal(out.get(), column // 2 + 10 * y + 100 * (z // 2))
    with pytest.raises(arax.KernelError, match="local memory"):
        own("reverse")(2, 4, (x, arax.LocalMemory(1 << 30))).wait()


def test_loose_pointers_take_what_c_would(server):
    doubles = arax.zeros(4)
    own("loose")(1, 1, (doubles, doubles, floats(), arax.zeros(2, RULE), doubles.view(np.float32))).wait()
    with pytest.raises(TypeError, match=r"'e' takes real\*, got a buffer of float64"):
        own("loose")(1, 1, (None, None, None, None, doubles))
    with pytest.raises(ValueError, match="multiple of 16"):
        own("loose")(1, 1, (None, None, floats(8)[1:], None, None))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda k, x: k(1, 4, (4, 1.0, x)), TypeError, "takes 4 arguments, got 3"),
        (lambda k, x: k(1, 4, (-1, 1.0, x, x)), ValueError, "'n' takes uint, which cannot hold -1"),
        (lambda k, x: k(1, 4, (1 << 32, 1.0, x, x)), ValueError, "cannot hold 4294967296"),
        (lambda k, x: k(1, 4, (2.5, 1.0, x, x)), ValueError, "cannot hold 2.5"),
        (lambda k, x: k(1, 4, (4, 1e60, x, x)), ValueError, "'a' takes float, which cannot hold"),
        (lambda k, x: k(1, 4, (4, "2", x, x)), TypeError, "'a' takes float, got str"),
        (lambda k, x: k(1, 4, (4, x, x, x)), TypeError, "'a' takes float, got Buffer"),
        (lambda k, x: k(1, 4, (4, np.complex64(1j), x, x)), TypeError, "'a' takes float, got complex"),
        (lambda k, x: k(1, 4, (4, 1.0, arax.ones(4), x)), TypeError, r"'x' takes float\*, got .* float64"),
        (lambda k, x: k(1, 4, (4, 1.0, np.ones(4).ctypes.data, x)), TypeError, "raw address.*asarray"),
        (lambda k, x: k((1.5,), (4,), (4, 1.0, x, x)), TypeError, "grid must be"),
        (lambda k, x: k((1, 1, 1, 1), 4, (4, 1.0, x, x)), ValueError, "one to three"),
        (lambda k, x: k(1, 0, (4, 1.0, x, x)), ValueError, "block"),
        (lambda k, x: k(1, 1 << 20, (4, 1.0, x, x)), ValueError, "over the limit"),
        (lambda k, x: k(1, 4, (4, 1.0, x, x), shared_mem=64), ValueError, "LocalMemory"),
    ],
)
def test_a_wrong_argument_raises_at_the_call(server, call, error, words):
    x = floats()
    with pytest.raises(error, match=words):
        call(own("saxpy"), x)
    assert x.get().tolist() == [1] * 4


def test_compile_errors_name_the_cause(opencl_device):
    with pytest.raises(arax.CompileError, match=r"(?s):2:.*undeclared identifier 'oops'"):
        arax.OpenCLKernel("kernel void k(global int *x) {\n *x = oops; }", "k")(1, 1, (None,))
    with pytest.raises(arax.CompileError, match=r"no kernel named 'saxpi'; it has: .*saxpy"):
        own("saxpi").compile()
    with pytest.raises(arax.CompileError, match="nonsense"):
        arax.OpenCLKernel(SOURCE, "saxpy", ["--nonsense"]).compile()
    own("saxpy")(1, 1, (0, 0, None, None)).wait()


def test_source_as_people_save_it(opencl_device, tmp_path, monkeypatch):
    (tmp_path / "mes en-têtes").mkdir()
    (tmp_path / "mes en-têtes" / "base.h").write_bytes("\ufeff// déjà\r\n#define BASE 40\r\n".encode())
    monkeypatch.chdir(tmp_path)
    code = '\ufeff// café\r\n#include "base.h"\r\n#define SUM \\\r\n (BASE + EXTRA)\r\n'
    code += "kernel void k(global int *x) { *x = SUM; }"
    x = arax.zeros((), np.int32)
    arax.OpenCLKernel(code, "k", ("-I", "mes en-têtes", "-DEXTRA=2"))(1, 1, (x,))
    assert x.item() == 42


def test_a_crash_fails_that_task_and_nothing_else(opencl_device):
    poke = own("poke")
    before, victim, after = (arax.zeros(4, np.int32) for _ in range(3))
    poke(1, 1, (before, 0))
    assert before[0].item() == 1
    crashes = arax.status()["helper_crashes"]
    crashing, later = poke(1, 1, (victim, WILD)), poke(1, 1, (after, 2))
    for look in (crashing.wait, victim.get):
        with pytest.raises(arax.KernelError, match=f"poke crashed on {opencl_device}: .*signal"):
            look()
    later.wait()
    assert (before.get().tolist(), after.get().tolist()) == ([1, 0, 0, 0], [0, 0, 1, 0])
    assert arax.status()["helper_crashes"] == crashes + 1


def test_the_tasks_around_a_crash_each_run_exactly_once(server):
    poke, buffers = own("poke"), [arax.zeros(1, np.int32) for _ in range(9)]
    with arax.Queue(device="shared"):
        for buffer in buffers * 20:
            poke(1, 1, (buffer, 0)).wait()
        for index, buffer in enumerate(buffers):
            poke(1, 1, (buffer, WILD if index == 4 else 0))
    with pytest.raises(arax.KernelError, match="crashed"):
        buffers.pop(4).get()
    assert [buffer.item() for buffer in buffers] == [21] * 8


def test_another_client_works_on_through_crashes(server):
    crasher = server.spawn(f"""
        poke = arax.OpenCLKernel({SOURCE!r}, "poke")
        for _ in range(3):
            try:
                poke(1, 1, (arax.zeros(1, "i4"), {WILD})).wait()
            except arax.KernelError:
                print("crashed")
    """)
    poke, x, rounds = own("poke"), arax.zeros(1, np.int32), 0
    while crasher.poll() is None:
        poke(1, 1, (x, 0)).wait()
        rounds += 1
    assert crasher.stdout.read() == "crashed\n" * 3
    assert x.item() == rounds > 0


def test_a_helper_maps_only_its_own_clients_memory(server):
    arenas = []
    for _ in range(2):
        with server.connect(name="owner"):
            own("poke")(1, 1, (arax.zeros(1, np.int32), 0)).wait()
            with server.connect():
                arax.ones(10_000).get()
                report = arax.status()
            number = max(each["id"] for each in report["clients"] if each["name"] == "owner")
            arenas += [arenas_of(each["pid"]) for each in report["helpers"] if each["client"] == number]
    assert [len(each) for each in arenas] == [1, 1]
    assert arenas[0] != arenas[1]


def test_an_endless_kernel_ends_with_its_client(server):
    client = server.spawn(f"""
        arax.connect(name="endless")
        arax.OpenCLKernel({SOURCE!r}, "forever")(1, 1, (arax.zeros(1, "i4"),))
        print(arax.status()["helpers"][-1]["pid"])
        arax.synchronize()
    """)
    helper = int(client.stdout.readline())
    own("poke")(1, 1, (arax.zeros(1, np.int32), 0)).wait()
    client.kill()
    eventually(lambda: not is_alive(helper))


def test_data_held_only_by_a_dead_helper_is_reported_lost(server):
    lost, safe = arax.zeros(10), arax.arange(10.0)
    with arax.Queue(device="pinned"):
        arax.kernel("axpy")(1, safe, lost).wait()
        (helper,) = [each["pid"] for each in arax.status()["helpers"] if each["client"] is None]
        assert os.sched_getaffinity(helper) == {min(os.sched_getaffinity(0))}
        os.kill(helper, signal.SIGKILL)
        eventually(lambda: helper not in [each["pid"] for each in arax.status()["helpers"]])
        with pytest.raises(arax.DataLost, match="only copy"):
            lost.get()
        assert safe.copy().get().sum() == 45


def test_more_clients_than_helpers_take_turns():
    program = f"""
        poke, x = arax.OpenCLKernel({SOURCE!r}, "poke"), arax.zeros(1, "i4")
        for _ in range(3):
            poke(1, 1, (x, 0)).wait()
            assert len(arax.status()["helpers"]) <= 1
            time.sleep(0.1)
        print(x.item())
    """
    with Server(device_table("own", zero_copy=False) + "[helpers]\nmax = 1") as server:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            assert list(pool.map(server.run, [program] * 3)) == ["3"] * 3
        assert server.status()["helper_crashes"] == 0
