"""A kernel cannot leave its memory, see another's, or run for ever, and a fault costs only its own task."""

import time

import numpy as np
import pytest

import arax_client as arax
from tests.support import eventually, until_proven

SOURCE = r"""
#include <cassert>
__constant__ int weights[4] = {1, 2, 3, 4};
__global__ void poke(int *out, long long at) { *(int *)((char *)out + at) = 7; }
__global__ void peek(const int *x, int *out, int at) { out[threadIdx.x] = x[at + (int)threadIdx.x]; }
__global__ void inner(int *out, int which, int at) {
    __shared__ int block[8];
    int own[8];
    for (int i = 0; i < 8; i++) own[(i + out[0]) & 7] = block[i] = i;
    __syncthreads();
    if (which == 0) out[1] = block[at];
    if (which == 1) out[2] = own[at];
    if (which == 2) out[3] = weights[at];
    if (which == 3) atomicAdd(out + at, 1);
    if (which == 4) __trap();
    assert(which != 5);
    __syncthreads();
}
__global__ void follow(int **pointers, int at) { pointers[0][at] = 7; }
__global__ void leftovers(int *out, int fill) {
    extern __shared__ int block[];
    volatile int own[64];
    for (int i = 0; i < 64; i++) out[i] |= block[i] | own[i], block[i] = own[i] = fill;
}
__global__ void endless(int *out, int with_barrier) {
    for (int value = 1; value != out[0]; value = value * 5 | 1)
        if (with_barrier) __syncthreads();
    out[1] = 1;
}
__global__ void nothing(int *out) { if (out[0]) out[1] = blockIdx.y; }
__global__ void seek(const int *x, int *out) { int i = 0; while (x[i] != 5) i++; *out = i; }
__global__ void count(unsigned *out, unsigned long long rounds) {
    unsigned value = 0;
    for (unsigned long long i = 0; i < rounds; i++) value = value * 3 + 1;
    *out = value;
}
"""
MODULE = arax.RawModule(SOURCE)


def launch(name, *arguments, threads=1, blocks=1, shared_mem=0):
    return MODULE.get_function(name)(blocks, threads, arguments, shared_mem)


def is_idle():
    return not any(each["busy_lanes"] for each in arax.status()["devices"])


@pytest.mark.parametrize("at", [40, -4, 1 << 40, -(1 << 63), 38, 2])
def test_a_stray_store_touches_nothing(cuda_device, at):
    whole, other = arax.zeros(30, np.int32), arax.zeros(3, np.int32)
    bad, good = launch("poke", whole[10:20], at), launch("poke", other, 4)
    why = "is not aligned" if at == 2 else "has 40 bytes"
    with pytest.raises(
        arax.KernelError, match=f"poke .* wrote 4 bytes at offset {at} of argument 'out', which {why}"
    ):
        bad.wait()
    good.wait()
    assert other.get().tolist() == [0, 7, 0]
    with pytest.raises(arax.KernelError):
        whole.get()


def test_a_proof_does_not_outlive_its_scalars(each_compiler):
    x, out = arax.arange(100, dtype=np.int32), arax.zeros(32, np.int32)
    until_proven(lambda: launch("peek", x[:50], out, 18, threads=32))
    assert out.get().tolist() == list(range(18, 50))
    tasks = [launch("peek", x[:50], arax.zeros(32, np.int32), at, threads=32) for at in (17, 19, 18, -1)]
    with pytest.raises(arax.KernelError, match="read 4 bytes at offset 200 of argument 'x'"):
        tasks[1].wait()
    with pytest.raises(arax.KernelError, match="offset -4 "):
        tasks[3].wait()
    arax.synchronize()
    assert x.get()[0] == 0  # it is only read, so it has not failed


def test_neighbouring_memory_is_as_it_was(server):
    """A view's neighbours are read through a mapping made before the fault."""
    with arax.Queue(device="shared"):
        whole = arax.asarray(np.zeros(3000, np.int32))
        with whole.map() as memory:
            pass
        for at in (-4, 4000, 7996):
            with pytest.raises(arax.KernelError):
                launch("poke", whole[1000:2000], at).wait()
            assert not memory.any()
            whole.set(np.zeros(3000, np.int32))


@pytest.mark.parametrize(
    ("which", "at", "message"),
    [
        (0, 8, "offset 32 of shared memory, which has 32 bytes"),
        (1, -1, "offset -4 of the thread's local memory"),
        (2, 4, "offset 16 of variable 'weights', which has 16 bytes"),
        (3, 4, "updated 4 bytes at offset 16 of argument 'out'"),
        (4, 0, "it trapped"),
        (5, 0, r"failed the assertion `which != 5` \(kernel.cu:16\)"),
    ],
)
def test_each_kind_of_fault_is_named(each_compiler, which, at, message):
    with pytest.raises(arax.KernelError, match=message):
        launch("inner", arax.zeros(4, np.int32), which, at, threads=40).wait()
    out = arax.zeros(4, np.int32)
    launch("inner", out, 2, 3)
    assert out.get().tolist() == [0, 0, 0, 4]


def test_null_stale_and_foreign_pointers_fault(cuda_device):
    with pytest.raises(arax.KernelError, match="argument 'out', which has 0 bytes"):
        launch("poke", None, 0).wait()
    freed, kept = arax.zeros(4, np.int32), arax.zeros(4, np.int32)
    addresses = [0, freed.ptr, kept.ptr + 16, kept.ptr + 2, np.zeros(4).ctypes.data, (1 << 64) - 4]
    freed.free()
    for address in addresses:
        kept.set([0] * 4)
        with pytest.raises(arax.KernelError, match=f"address {address:#x}, which is in no buffer"):
            launch("follow", arax.asarray([address], np.uint64), 0).wait()


def test_an_address_means_nothing_to_another_client(server):
    secret = arax.zeros(4, np.int32)
    code = f"""
        try: arax.RawKernel({SOURCE!r}, "follow")(1, 1, (arax.asarray([{secret.ptr}], np.uint64), 0)).wait()
        except arax.KernelError as error: print(error)"""
    assert "in no buffer" in server.run(code)
    assert not secret.get().any()


def test_shared_and_local_memory_start_as_zeros(each_compiler):
    out = arax.zeros(64, np.int32)
    until_proven(lambda: launch("leftovers", out, -1, blocks=1, shared_mem=256))
    assert not out.get().any()


def test_a_search_past_the_end_stops(each_compiler):
    with pytest.raises(arax.KernelError, match="offset 400 of argument 'x'"):
        launch("seek", arax.zeros(100, np.int32), arax.zeros(1, np.int32)).wait()


@pytest.mark.parametrize(
    ("name", "arguments", "blocks"),
    [
        ("endless", (0,), 50),
        ("endless", (1,), 50),
        ("count", (1 << 62,), 1),
        ("nothing", (), (1 << 30, 65535)),
    ],
    ids=["loop", "loop with a barrier", "counted loop", "grid"],
)
def test_a_running_kernel_can_be_cancelled(cuda_device, name, arguments, blocks):
    if (cuda_device, name) == ("mock", "nothing"):
        pytest.skip("a slice for a GPU takes the stand-in a minute")
    out, other = arax.zeros(2, np.int32), arax.zeros(1, np.uint32)
    launch("count", other, 1).wait()
    task = launch(name, out, *arguments, threads=64, blocks=blocks)
    behind = launch("count", other, 3)
    try:
        eventually(lambda: not is_idle(), 60)
        time.sleep(0.2)
    finally:
        assert task.cancel()
    behind.wait(100)
    assert other.item() == 13
    with pytest.raises(arax.Cancelled):
        out.get()


def test_a_killed_client_takes_its_endless_kernel_with_it(server):
    client = server.spawn(f"""
        with arax.Queue(device="shared"):
            arax.RawKernel({SOURCE!r}, "endless")(100, 64, (arax.zeros(2, np.int32), 0)).wait()""")
    eventually(lambda: not is_idle(), 60)
    assert arax.arange(3).copy().get().tolist() == [0, 1, 2]
    client.kill()
    eventually(is_idle)


def test_a_long_grid_runs_whole_in_slices(each_compiler):
    source = """__global__ void k(int *seen, int rounds) {
        int i = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        for (int round = 0; round < rounds && seen[0] < 0; round++) seen[i] = -1;
        if (threadIdx.x == 0) atomicAdd(seen + i, i + 1);
    }"""
    seen = arax.zeros(300 * 3 * 2, np.int32)
    arax.RawKernel(source, "k")((300, 3, 2), (32,), (seen, 10**7))
    assert seen.get().tolist() == list(range(1, 1801))


@pytest.mark.parametrize("opencl_device", ["shared", "pocl"], indirect=True)
@pytest.mark.parametrize("threads", [4, 1024])
def test_large_local_arrays_run_or_are_refused(opencl_device, threads):
    source = """__global__ void k(int *out, int step) {
        int own[COUNT];
        for (int i = 0; i < COUNT; i++) own[i * step] = i + threadIdx.x;
        __syncthreads();
        out[threadIdx.x] = own[step * (COUNT - 1)];
    }"""
    for count in (700, 20_000):
        out = arax.zeros(threads, np.int32)
        task = arax.RawKernel(source, "k", (f"-DCOUNT={count}",))(8, threads, (out, 1))
        if count * threads > 1 << 20 and opencl_device == "pocl":
            with pytest.raises(arax.KernelError, match="use smaller blocks"):
                task.wait()
        else:
            assert out.get().tolist() == list(range(count - 1, count - 1 + threads))
