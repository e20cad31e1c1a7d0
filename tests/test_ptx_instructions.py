"""Each instruction, on edge values and random ones, against exact arithmetic."""

import itertools
import random

import numpy as np
import pytest

import arax_client as arax
from tests.ptx_model import ANY, FORMATS, NAN, evaluate, rounded, to_float, width

COUNT = 384
MODES = ("rn", "rz", "rm", "rp")
INTEGERS = [sign + bits for sign in "su" for bits in ("16", "32", "64")]


def forms(ops, kinds, shape):
    """`shape` has the types of the result and sources: T, W for twice T, w for 32 bits, p for a test."""
    for op, kind in itertools.product(ops.split(), kinds):
        meaning = {"T": kind, "W": f"b{2 * width(kind)}", "w": "u32", "p": "pred"}
        yield f"{op}.{kind}", [meaning[letter] for letter in shape]


def conversions(modes, news, olds):
    return [(f"cvt{mode}.{new}.{old}", [new, old]) for mode, new, old in itertools.product(modes, news, olds)]


def directed(ops):
    return " ".join(f"{op}.{mode}" for op in ops.split() for mode in MODES)


BITS, NARROW, WORDS = ["b16", "b32", "b64"], ["s16", "u16", "s32", "u32"], ["s32", "u32", "s64", "u64"]
FLOATS, ALL_INTEGERS = ["f32", "f64"], ["s8", "u8", *INTEGERS]
ROUNDINGS, TO_WHOLE = [f".{mode}" for mode in MODES], [f".{mode}i" for mode in MODES]
TESTS = "setp.eq setp.ne setp.le setp.gt setp.equ setp.neu setp.ltu setp.geu setp.num setp.nan"
FAMILIES = {
    "integers": [
        *forms("add sub mul.lo mul.hi div rem min max", INTEGERS, "TTT"),
        *forms("mad.lo mad.hi sad", INTEGERS, "TTTT"),
        *forms("mul.wide", NARROW, "WTT"),
        *forms("mad.wide", NARROW, "WTTW"),
        *forms("add.sat sub.sat", ["s32"], "TTT"),
        *forms("mul24.lo mul24.hi", ["s32", "u32"], "TTT"),
        *forms("mad24.lo mad24.hi", ["s32", "u32"], "TTTT"),
        *forms("abs neg", INTEGERS[:3], "TT"),
        *forms("setp.lt setp.ge setp.ne", INTEGERS, "pTT"),
    ],
    "bits": [
        *forms("and or xor", BITS, "TTT"),
        *forms("not cnot", BITS, "TT"),
        *forms("shl", BITS, "TTw"),
        *forms("shr", INTEGERS, "TTw"),
        *forms("popc clz", BITS[1:], "wT"),
        *forms("brev", BITS[1:], "TT"),
        *forms("bfind bfind.shiftamt", WORDS, "wT"),
        *forms("bfe", WORDS, "TTww"),
        *forms("bfi", BITS[1:], "TTTww"),
        *forms("shf.l.wrap shf.l.clamp shf.r.wrap shf.r.clamp prmt", ["b32"], "TTTT"),
    ],
    "floats": [
        *forms(directed("add sub mul div") + " min max copysign", FLOATS, "TTT"),
        *forms(directed("fma"), FLOATS, "TTTT"),
        *forms(directed("sqrt rcp") + " abs neg", FLOATS, "TT"),
        *forms("add.rn.ftz mul.rn.ftz add.rn.sat mul.rz.ftz.sat min.ftz", ["f32"], "TTT"),
        *forms(TESTS, FLOATS, "pTT"),
    ],
    "halves": [
        *forms("add.rn sub.rn mul.rn min max", ["f16", "bf16"], "TTT"),
        *forms("fma.rn", ["f16", "bf16"], "TTTT"),
        *forms("add.rn.sat mul.rn.ftz", ["f16"], "TTT"),
        *forms("setp.lt setp.neu", ["f16", "bf16"], "pTT"),
        *conversions([""], FLOATS, ["f16", "bf16"]),
        *conversions(ROUNDINGS, ["f16", "bf16"], [*FLOATS, "s32", "u64"]),
        *conversions([".rni", ".rmi"], ["f16", "s32", "u16"], ["f16"]),
    ],
    "conversions": [
        *conversions([""], ALL_INTEGERS, ["s8", "u16", "s32", "u64"]),
        *conversions([".sat"], ["s8", "u8", "s16", "u32"], ["s64", "u64"]),
        *conversions(ROUNDINGS, FLOATS, WORDS),
        *conversions(ROUNDINGS, ["f32"], ["f64"]),
        *conversions(TO_WHOLE, WORDS, FLOATS),
        *conversions([".rzi"], ALL_INTEGERS[:3], FLOATS),
        *(each for kind in FLOATS for each in conversions([*TO_WHOLE, ".sat"], [kind], [kind])),
        *conversions([""], ["f64"], ["f32"]),
    ],
}


def edges(kind):
    if kind not in FORMATS:
        top = 1 << width(kind)
        near = [0, 8, 16, 24, 32, 64, 256, top >> 1, top >> 2, 1 << 24, 1 << 31, 1 << 53]
        return [(each + step) % top for each in near for step in (-1, 0, 1)]
    numbers = (
        0.0,
        0.5,
        1.0,
        1.5,
        2.5,
        3.0,
        0.1,
        255.5,
        2.0**15,
        65520.0,
        2.0**31,
        2.0**32,
        2.0**63,
        2.0**64,
        np.inf,
    )
    middles = [rounded(each, kind) for each in numbers] + [1 << FORMATS[kind][1]]
    sign = 1 << width(kind) - 1
    return [(each + step) % sign | minus for each in middles for step in (-1, 0, 0, 1) for minus in (0, sign)]


def operands(generator, kinds):
    rows = []
    for _ in range(COUNT):
        row = [
            generator.choice([*generator.sample(edges(each), 2), generator.getrandbits(width(each))])
            for each in kinds
        ]
        if len(kinds) > 1 and len(set(kinds)) == 1 and kinds[0] in FORMATS and generator.random() < 0.3:
            # Terms that nearly cancel are where rounding goes wrong.
            first = to_float(row[0], kinds[0]) * (to_float(row[1], kinds[0]) if len(kinds) == 3 else 1)
            row[-1] = (0 if first != first else rounded(-first, kinds[0])) ^ generator.randrange(4)
        rows.append(row)
    return rows


def register(kind, number):
    return f"%{'p' if kind == 'pred' else f'b{max(width(kind), 16)}_'}{number}"


def run(tmp_path, lines, data):
    """Each thread has a column of `data`, five words for each line; `%at` points to a line's."""
    body = "\n".join(f"{line}\nadd.u64 %at, %at, {40 * data.shape[1]};" for line in lines)
    (tmp_path / "test.ptx").write_text(f""".version 8.0 .target sm_90 .address_size 64
        .visible .entry test(.param .u64 data) {{
        .reg .pred %p<5>; .reg .b16 %b16_<5>; .reg .b32 %b32_<5>; .reg .b64 %b64_<5>, %at;
        ld.param.u64 %at, [data]; mov.u32 %b32_0, %ctaid.x; mov.u32 %b32_1, %tid.x;
        mad.lo.u32 %b32_0, %b32_0, 32, %b32_1; mad.wide.u32 %at, %b32_0, 40, %at;
        {body}
        }}""")
    buffer = arax.asarray(data)
    arax.RawModule(path=tmp_path / "test.ptx").get_function("test")((data.shape[1] // 32,), (32,), (buffer,))
    return buffer.get()


def line_for(name, kinds, reloads=True):
    loads = [f"ld.global.b{width(k)} {register(k, i)}, [%at+{8 * i}];" for i, k in enumerate(kinds) if i]
    result, store = register(kinds[0], 0), f"st.global.b{width(kinds[0])} [%at], {register(kinds[0], 0)};"
    if kinds[0] == "pred":
        store = f"selp.b32 %b32_0, 1, 0, {result}; st.global.b32 [%at], %b32_0;"
    return f"{' '.join(loads * reloads)} {name} {', '.join(map(register, kinds, range(5)))}; {store}"


@pytest.mark.parametrize("family", FAMILIES)
def test_instructions_are_exact(each_compiler, tmp_path, family):
    if each_compiler == "mock" and family != "bits":
        pytest.skip("the stand-in for a GPU computes with the translation that the other cases test")
    generator, instructions = random.Random(family), sorted(FAMILIES[family], key=lambda each: each[1][1:])
    data, lines = np.zeros((len(instructions), COUNT, 5), np.uint64), []
    for sources, group in itertools.groupby(instructions, key=lambda each: each[1][1:]):
        values = np.array(operands(generator, sources), np.uint64)
        for index, (name, kinds) in enumerate(group):  # they share their loads, which take long to compile
            data[len(lines), :, 1 : len(kinds)] = values
            lines.append(line_for(name, kinds, reloads=not index))
    results = run(tmp_path, lines, data)
    wrong = {}
    for rows, (name, (kind, *sources)) in zip(results.tolist(), instructions, strict=True):
        for found, *given in rows:
            expected = evaluate(name, *given[: len(sources)])
            if expected is NAN:
                right = np.isnan(to_float(found, kind))
            else:
                right = expected is ANY or found == expected % (1 << width(kind))
            if not right and not (name.startswith("copysign") and np.isnan(to_float(given[0], kind))):
                wrong[name] = f"{[hex(each) for each in given]}: {found:#x}, not {expected}"
    assert not wrong


def test_carries_make_wide_arithmetic(each_compiler, tmp_path):
    data = np.zeros((3, COUNT, 5), np.uint64)
    data[:, :, 1:] = np.array(operands(random.Random(0), ["u64"] * 4), np.uint64)
    load = " ".join(f"ld.global.b64 %b64_{i}, [%at+{8 * i}];" for i in range(1, 5))
    store = " ".join(f"st.global.b64 [%at+{8 * i}], %b64_{i};" for i in range(3))
    chains = [
        "add.cc.u64 {0}, {1}, {3}; addc.cc.u64 {1}, {2}, {4}; addc.u64 {2}, 0, 0;",
        "sub.cc.u64 {0}, {1}, {3}; subc.cc.u64 {1}, {2}, {4}; subc.u64 {2}, 0, 0;",
        "mad.lo.cc.u64 {0}, {1}, {2}, {3}; madc.hi.cc.u64 {1}, {1}, {2}, {4}; addc.u64 {2}, 0, 0;",
    ]
    lines = [f"{load} {each.format(*(f'%b64_{i}' for i in range(5)))} {store}" for each in chains]
    results = run(tmp_path, lines, data).tolist()
    for index, (_, a, b, c, d) in enumerate(data[0].tolist()):
        x, y = b << 64 | a, d << 64 | c
        found = [sum(word << 64 * i for i, word in enumerate(rows[index][:3])) for rows in results]
        assert found == [x + y, (x - y) % (1 << 192), a * b + y]


def test_approximate_functions_keep_their_error_bounds(each_compiler, tmp_path):
    spread = np.random.default_rng(0).uniform(-1, 1, COUNT)
    cases = {
        "ex2.approx": (np.exp2, np.r_[150 * spread[:-5], np.inf, -np.inf, np.nan, 0, 128], 0),
        "ex2.approx.ftz": (lambda x: np.exp2(x) * (x >= -126), 140 * spread, 0),
        "lg2.approx": (np.log2, np.exp2(100 * spread), 2**-22),
        "rsqrt.approx": (lambda x: x**-0.5, np.exp2(100 * spread), 0),
        "sin.approx": (np.sin, np.pi * spread, 2**-20),
        "cos.approx": (np.cos, np.pi * spread, 2**-20),
    }
    data = np.zeros((len(cases), COUNT, 5), np.uint64)
    data[:, :, 1] = np.array([values for _, values, _ in cases.values()], np.float32).view(np.uint32)
    results = run(tmp_path, [line_for(f"{name}.f32", ["f32", "f32"]) for name in cases], data)
    for rows, (function, _, slack) in zip(
        results.astype(np.uint32).view(np.float32), cases.values(), strict=True
    ):
        with np.errstate(all="ignore"):
            expected = function(rows[:, 1].astype(float)).astype(np.float32)
        np.testing.assert_allclose(rows[:, 0], expected, 2**-22, slack + 2**-148)
