"""The prover against brute force: random programs are run thread by thread, and every claim is checked.

A wrong proof would let a kernel out of its buffer.
"""

import itertools
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arax_client.cuda
from arax_server.ptx.ir import LOCAL, SHARED, Region
from arax_server.ptx.kernel import analyse
from arax_server.ptx.module import parse_module
from arax_server.ptx.prover import Launch, prove
from arax_server.ptx.slicing import WITHOUT_WRAPPING
from benchmarks.cuda_kernels import SUITE, cases
from tests.ptx_model import to_int
from tests.random_ptx import NUMBERS, TOP, Writer, run_thread

BUFFER = Region("global", 0)
MOST_STEPS = 500


def overflows(instruction, sources):
    a, b, c = (to_int(each, "s32") for each in (*sources, 0, 0)[:3])
    if instruction.name in ("cvt.u64.u32", "mul.wide.u32"):
        return min(a, b) < 0
    results = {
        "add": [a + b],
        "sub": [a - b],
        "mul": [a * b],
        "mad": [a * b, a * b + c],
        "shl": [a << (b & 63)],
    }
    return not all(-TOP <= each < TOP for each in results[instruction.op])


def check(text, random):
    """Returns how many accesses that ran were proven."""
    kernel, proven = analyse(parse_module(text), "k", [0]), set()
    for _ in range(4):
        grid, block = (random.randint(1, 3), 1, 1), (random.randint(1, 4), random.randint(1, 2), 1)
        m, n = (random.choice(NUMBERS) % (1 << 32) for _ in "mn")
        start, size = (
            random.choice([0, 0, 0, 2]),
            random.choice([4, 16, 17, 32, 48, 64, 400, 1 << 20, 1 << 34]),
        )
        blocks = range(random.randrange(grid[0]), grid[0])
        launch = Launch(
            grid,
            block,
            struct.pack("<QII", 0, m, n),
            0,
            {BUFFER: (start, size)},
            (blocks, range(1), range(1)),
        )
        if random.random() < 0.3:
            spread = (to_int(m, "s32") - random.choice([0, 5]), to_int(m, "s32") + random.choice([0, 9]))
            launch = launch._replace(spreads={8: spread})
        assumed, most_steps, ranges = prove(kernel.facts.slice, launch, 1 << 999)
        exact = {each for each, parts in kernel.parts.items() if assumed.exact.issuperset(parts)}
        for own, x, y in itertools.product(blocks, range(block[0]), range(block[1])):
            inputs = {("param", 8): m, ("param", 12): n, ("ntid", 0): block[0], ("ctaid", 0): own}
            thread = run_thread(kernel, inputs | {("tid", 0): x, ("tid", 1): y}, random)
            for steps, (each, sources) in enumerate(itertools.islice(thread, MOST_STEPS), 1):
                assert steps <= most_steps
                assert not (each in exact and each.name in WITHOUT_WRAPPING and overflows(each, sources))
                if each.op in ("ld", "st"):
                    offset, nbytes = sources[0], kernel.facts.sites[each.site].nbytes
                    is_inside = offset + nbytes <= size
                    if is_inside:
                        touched = ranges[BUFFER, each.op == "st"]
                        assert touched.start <= offset <= touched.stop - nbytes
                    if each.site in assumed.sites:
                        assert is_inside
                        assert (start + offset) % nbytes == 0
                        proven.add(each.site)
    return len(proven)


@settings(max_examples=settings.default.max_examples // 2)
@given(st.randoms(use_true_random=True))
def test_whatever_is_proven_is_true(random):
    assert sum(check(Writer(random).text(), random) for _ in range(12))


@pytest.mark.parametrize("case", list(cases(8)), ids=lambda case: case.name)
def test_ordinary_kernels_are_proven_and_not_when_an_output_is_short(case):
    image = arax_client.cuda.read_file(SUITE.with_suffix(".cu"))
    arrays = {index: each for index, each in enumerate(case.arguments) if each.ndim}
    facts = analyse(parse_module(image.units[0]), case.name, list(arrays)).facts
    parameters = bytearray(sum(facts.parameters[-1]))
    for value, (offset, size) in zip(case.arguments, facts.parameters, strict=True):
        parameters[offset : offset + size] = bytes(size) if value.ndim else value.tobytes()
    regions = {Region("global", index): (0, each.nbytes) for index, each in enumerate(arrays.values())}
    regions |= {SHARED: (0, facts.shared_bytes), LOCAL: (0, facts.local_bytes)}
    output = Region("global", len(arrays) - 1)

    def unproven(regions):
        launch = Launch((*case.grid, 1, 1)[:3], (*case.block, 1, 1)[:3], bytes(parameters), 0, regions)
        proof = prove(facts.slice, launch, 1 << 24)
        sites = [site for number, site in enumerate(facts.sites) if number not in proof.assumptions.sites]
        return {region for site in sites for region in site.regions}, proof.ranges[output, True]

    left, written = unproven(regions)
    assert not left or (case.family == "irregular" and output not in left) or case.name == "histogram"
    assert output in unproven(regions | {output: (0, written.stop - 1)})[0]
    assert [each.access for each in facts.windows] == ["read"] * (len(arrays) - 1) + ["update"]
