"""Barriers and warp instructions keep CUDA's meaning, however the threads of a block part ways."""

import functools
import itertools
import random

import numpy as np
import pytest

import arax_client as arax
from tests.support import until_proven

MASK = 0xFFFFFFFF


def run(body, threads, *, blocks=1, data=None, prelude="", options=(), shared_mem=0, twice=False):
    """`body` has the thread `t` and the input `x`, and sets `out[t]`. `twice` runs both variants."""
    code = f"""{prelude}
    __global__ void test(const unsigned *x, unsigned *out) {{
        unsigned t = threadIdx.x + blockDim.x * threadIdx.y, lane = t % 32;
        out += blockIdx.x * blockDim.x * blockDim.y;
        {body}
    }}"""
    block = threads if isinstance(threads, tuple) else (threads,)
    out = arax.zeros((blocks, np.prod(block)), np.uint32)
    x = arax.asarray(np.arange(np.prod(block)) if data is None else data, np.uint32)
    launch = functools.partial(arax.RawKernel(code, "test", options), (blocks,), block, (x, out), shared_mem)
    launch()
    first, *others = out.get()
    if twice:
        until_proven(launch)
        out.set(np.zeros(out.shape, out.dtype))
        launch()
        others += list(out.get())
    assert all((each == first).all() for each in others)
    return first


class Program:
    """A random kernel, as CUDA and as a Python generator that yields at each meeting."""

    def __init__(self, seed, threads):
        self.random, self.threads, self.loops = random.Random(seed), threads, itertools.count()
        self.meetings = self.random.choice(
            [["sync"], ["sync", "count"], ["shuffle"], ["shuffle", "ballot", "sync"]]
        )
        self.tests = self.random.sample(
            [
                "t % 3 == 1",
                "t / 32 == 1",
                "t > 40",
                "v % 4 == 0",
                "x[1] == 1",
                "x[2] == 1",
                "x[t] % 2 == 0",
                "grid == 3",
            ],
            3,
        )
        self.cuda, self.python = [], ["def thread(t, x, grid=3):", " v = t"]
        self.block(self.random.choice([1, 2]), 1)
        self.python.append(" return v; yield")

    def add(self, cuda, python, indent):
        self.cuda.append(cuda)
        self.python.append(" " * indent + python.replace("/", "//"))

    def block(self, depth, indent):
        choose = self.random.choice
        for _ in range(self.random.randint(2, 3)):
            kind, number = self.random.random(), self.random.randint(1, 9)
            if kind < 0.5 or not depth:
                name = choose(self.meetings)
                self.add(
                    f"v = v * 3 + {name}(v, {number});",
                    f"v = v * 3 + (yield {name!r}, v, {number}) & {MASK}",
                    indent,
                )
            elif kind < 0.6:
                test = choose(self.tests)
                self.add(f"if ({test}) {{ out[t] = v; return; }}", f"if {test}: return v", indent)
            else:
                counter, limit = f"i{next(self.loops)}", choose(["x[2]", "grid", "grid", "t % 3", "t / 32"])
                test = choose(self.tests)
                if kind < 0.8:
                    self.add(f"if ({test}) {{", f"if {test}:", indent)
                else:
                    loop = f"for (unsigned {counter} = 0; {counter} < {limit}; {counter}++) {{"
                    self.add(f"#pragma unroll 1\n{loop}", f"for _ in range({limit}):", indent)
                self.block(depth - 1, indent + 1)
                if kind < 0.67:
                    self.add("} else {", "else:", indent)
                    self.block(depth - 1, indent + 1)
                self.cuda.append("}")

    def expected(self):
        """None if the threads would wait for ever."""
        scope, count = {}, self.threads
        exec("\n".join(self.python), scope)
        threads = [scope["thread"](t, range(count)) for t in range(count)]
        waiting, results, answers = {}, [0] * count, dict.fromkeys(range(count))
        while answers:
            for t, answer in answers.items():
                try:
                    waiting[t] = threads[t].send(answer)
                except StopIteration as end:
                    results[t] = end.value
                    waiting.pop(t, None)
            answers = {}
            for t, (name, _, number) in waiting.items():
                group = {
                    u: each for u, each in waiting.items() if name in ("sync", "count") or u // 32 == t // 32
                }
                if all(each[0] == name for each in group.values()):
                    odd = [u % 32 for u, (_, v, _) in group.items() if v & 1]
                    partner = group.get(t ^ number, (0, 0))[1]
                    answers[t] = {"count": len(odd), "ballot": sum(1 << u for u in odd)}.get(name, partner)
        return None if waiting else results


_MEETINGS = """
__shared__ unsigned posts[96], stamps[96];
#define grid gridDim.x
#define ME (threadIdx.x + blockDim.x * threadIdx.y)
__device__ unsigned sync_(unsigned v, unsigned by, unsigned &round) {
    posts[ME] = v, stamps[ME] = ++round;
    __barrier_sync(0);
    v = stamps[ME ^ by] == round ? posts[ME ^ by] : 0;
    __barrier_sync(0);
    return v;
}
#define sync(v, by) sync_(v, by, round)
#define count(v, by) __syncthreads_count(v & 1)
#define ballot(v, by) __ballot_sync(~0u, v & 1)
#define shuffle(v, by) __shfl_xor_sync(~0u, v, by)
"""


def check_random_program(seed):
    """Returns whether the program is one that ends."""
    program = Program(seed, 80)
    if (expected := program.expected()) is None:
        return False
    body = "\n".join(["unsigned v = t, round = 0;", *program.cuda, "out[t] = v;"])
    assert run(body, 80, blocks=3, prelude=_MEETINGS, twice=True).tolist() == expected, body
    return True


@pytest.mark.parametrize(
    ("opencl_device", "seeds"), [("shared", range(24)), ("pocl", range(24, 32))], indirect=["opencl_device"]
)
def test_random_control_flow(opencl_device, seeds):
    assert sum(map(check_random_program, seeds)) > len(seeds) // 2


@pytest.mark.parametrize("threads", [(64,), (8, 8)], ids=str)
def test_shuffles(each_compiler, threads):
    body = """unsigned v = x[t];
        out[t] = __shfl_sync(~0u, v, 5) + 3 * __shfl_up_sync(~0u, v, 3) + 5 * __shfl_down_sync(~0u, v, 2, 8)
            + 7 * __shfl_xor_sync(~0u, v, 20) + 11 * __shfl_sync(~0u, v, lane + 1, 4)
            + (unsigned)__shfl_up_sync(~0u, (double)v, 1, 16);"""
    t = np.arange(64)
    expected = (t & 32 | 5) + 3 * np.where(t % 32 >= 3, t - 3, t) + 5 * np.where(t % 8 < 6, t + 2, t)
    expected += 7 * (t ^ 20) + 11 * (t & ~3 | (t + 1) & 3) + np.where(t % 16, t - 1, t)
    assert run(body, threads).tolist() == expected.tolist()


def test_votes_matches_and_reductions_in_part_of_a_warp(each_compiler):
    body = """unsigned mask = __ballot_sync(~0u, x[t] % 3 != 0);
        if (x[t] % 3 == 0) return;
        int same;
        out[t] = __match_any_sync(mask, x[t] % 5) ^ __match_any_sync(mask, (long long)(x[t] % 2) << 40) * 3
            ^ __reduce_add_sync(mask, x[t]) * 5 ^ __reduce_min_sync(mask, -(int)x[t]) * 7
            ^ __all_sync(mask, x[t] > 20) * 11 ^ __any_sync(mask, x[t] == 4) * 13
            ^ __uni_sync(mask, x[t] < 32) * 17 ^ __match_all_sync(mask, x[t] / 32, &same) * 19;"""
    expected = [0] * 45
    for t in [each for each in range(45) if each % 3]:
        peers = [u for u in range(t & 32, min((t & 32) + 32, 45)) if u % 3]
        fives, twos, ones = (sum(1 << u % 32 for u in peers if (u - t) % n == 0) for n in (5, 2, 1))
        parts = fives, twos * 3, sum(peers) * 5, -max(peers) * 7, (t >= 32) * 11, (t < 32) * 13, 17, ones * 19
        expected[t] = int(np.bitwise_xor.reduce(parts)) & MASK
    assert run(body, 45).tolist() == expected


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimised", "debug"])
def test_cooperative_groups(each_compiler, options):
    prelude = "#include <cooperative_groups/reduce.h>\nnamespace cg = cooperative_groups;"
    body = """auto block = cg::this_thread_block();
        auto tile = cg::tiled_partition<8>(block);
        unsigned total = cg::reduce(tile, x[t], cg::plus<unsigned>());
        block.sync();
        if (t % 3 == 0) {
            auto some = cg::coalesced_threads();
            total += 1000 * (some.shfl(t, some.thread_rank()) == t);
        }
        out[t] = total;"""
    t = np.arange(64)
    assert (
        run(body, 64, prelude=prelude, options=options).tolist()
        == (t // 8 * 64 + 28 + 1000 * (t % 3 == 0)).tolist()
    )


def test_a_barrier_waits_for_what_a_returning_thread_wrote(each_compiler):
    body = """__shared__ unsigned left[50];
        unsigned total = 0;
        for (unsigned round = 0; round < x[49]; round++) {
            if (t == round) { left[t] = t + 1; return; }
            __syncthreads();
            out[t] = total += left[round];
        }"""
    assert run(body, 50).tolist() == [t * (t + 1) // 2 for t in range(50)]


def test_a_warp_that_counts_on_running_in_step(each_compiler):
    body = """extern __shared__ unsigned sums[];
        sums[t] = x[t];
        __syncthreads();
        volatile unsigned *seen = sums;
        if (t < 32) for (int by = 32; by; by /= 2) seen[t] += seen[t + by];
        __syncthreads();
        out[t] = sums[0];"""
    assert run(body, 64, shared_mem=256).tolist() == [sum(range(64))] * 64


def test_threads_can_wait_for_one_another_in_a_loop(each_compiler):
    body = """__shared__ unsigned lock, count, turn;
        if (t == 0) lock = count = 0, turn = 39;
        __syncthreads();
        while (atomicCAS(&lock, 0, 1)) {}
        *(volatile unsigned *)&count += t;
        __threadfence_block();
        atomicExch(&lock, 0);
        __syncthreads();
        while (*(volatile unsigned *)&turn != t) {}
        out[t] = atomicAdd(&count, 1);
        atomicSub(&turn, 1);"""
    assert run(body, 40).tolist() == [sum(range(40)) + 39 - t for t in range(40)]


def test_a_loop_that_shared_memory_ends(each_compiler):
    body = """__shared__ unsigned changed, values[40];
        values[t] = x[t];
        do {
            __syncthreads();
            unsigned larger = max(values[t], values[(t + 1) % 40]);
            changed = 0;
            __syncthreads();
            if (larger != values[t]) changed = 1, values[t] = larger;
            __syncthreads();
        } while (changed);
        __syncthreads();
        out[t] = values[39 - t];"""
    assert run(body, 40).tolist() == [39] * 40


@pytest.mark.parametrize("opencl_device", ["shared", "pocl"], indirect=True)
def test_a_deadlock_fails_the_task(opencl_device):
    with pytest.raises(arax.KernelError, match="wait for one another for ever"):
        run("if (x[t] % 2) __syncthreads(); else out[t] = __shfl_sync(~0u, t, 1);", 32)
