"""Barriers and warp instructions. Each thread posts in local memory, all meet, and each collects its answer.

So a warp has 32 lanes on any device. Posts go to two sets of arrays in turn, which saves a second barrier.
"""

from typing import Literal, NamedTuple

from arax_server.ptx import opcodes
from arax_server.ptx.ir import WIDTHS, Instruction
from arax_server.ptx.opencl.text import Registers, allow, c_type, unsupported

Scope = Literal["block", "warp", "loose"]  # who must be there; a loose one waits for nobody
ARRAYS = {"words": "u32", "highs": "u32", "flags": "u8", "tags": "u64"}

_FLAGS = "(local any_ulong *)&flags[turn][thread & ~31ul]"
_LANE = "(thread & 31)"
_REDUCTIONS = {"add": "{} + {}", "min": "min({}, {})", "max": "max({}, {})"}
_REDUCTIONS |= {"and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}"}


class Meeting(NamedTuple):
    scope: Scope
    posts: dict[str, str]  # by array
    collect: list[str]
    name: str = ""  # lanes meet at any instruction with the same name and mask
    mask: str = "0"


def scope_of(instruction: Instruction) -> Scope | None:
    if instruction.op in opcodes.BARRIERS:
        return "warp" if "warp" in instruction.modifiers else "block"
    if instruction.op in ("activemask", "pause"):
        return "loose"
    return "warp" if instruction.op in opcodes.WARP_OPS else None


def meeting(instruction: Instruction, registers: Registers, in_step: bool) -> Meeting:
    """`in_step` says that all who meet are at this very instruction."""
    op, scope, results = instruction.op, scope_of(instruction), instruction.results
    if scope == "block":
        return _barrier(instruction, registers)
    if scope == "loose":
        lanes = f"lanes({_FLAGS}, 0)" if in_step else "alike(&tags[turn][thread & ~31ul], own->tag)"
        return Meeting(
            "loose", {"flags": "1"} if results else {}, [registers.write(r, "b32", lanes) for r in results]
        )
    if "sync" not in instruction.modifiers:
        raise instruction.error("this form went with Volta: use the one with .sync")
    mask = registers.read(instruction.sources[-1], "u32")
    if op in opcodes.BARRIERS:
        return Meeting("warp", {}, [], "bar", mask)
    kinds, source_kinds = opcodes.operand_types(instruction)
    sources = list(map(registers.read, instruction.sources, source_kinds))
    posts, lines, answers = _WARP_OPS[op](instruction, sources)
    collect = ["{", *lines, *map(registers.write, results, kinds, answers), "}"]
    return Meeting("warp", posts, collect, instruction.name, mask)


def _barrier(instruction: Instruction, registers: Registers) -> Meeting:
    allow(instruction, ("sync", "cta", "aligned", "red", "popc", "and", "or"))
    if len(instruction.sources) != 1 + ("red" in instruction.modifiers):
        raise instruction.error("only NVIDIA GPUs have barriers for part of a block")
    if "red" not in instruction.modifiers:
        return Meeting("block", {}, [])
    is_all, holds = "and" in instruction.modifiers, registers.read(instruction.sources[-1], "pred")
    count = f"{'!' * is_all}count((local any_ulong *)flags[turn], threads)"
    answer = registers.write(instruction.results[0], instruction.types[0], count)
    return Meeting("block", {"flags": f"{'!' * is_all}{holds}"}, [answer])


_Parts = tuple[dict[str, str], list[str], list[str]]  # posts, statements, and an answer for each result


def _shuffle(instruction: Instruction, sources: list[str]) -> _Parts:
    value, by, limits, _ = sources
    way = instruction.pick("up", "down", "bfly", "idx")
    source = {
        "up": "lane - by",
        "down": "lane + by",
        "bfly": "lane ^ by",
        "idx": "(lane & fixed) | (by & ~fixed)",
    }[way]
    lines = [
        f"int lane = {_LANE}, by = {by} & 31, fixed = {limits} >> 8 & 31, from = {source};",
        f"int edge = (lane & fixed) | ({limits} & 31 & ~fixed);",
        f"bool valid = from {'>=' if way == 'up' else '<='} edge;",
    ]
    other = {"up": "thread - by", "down": "thread + by", "bfly": "thread ^ by"}.get(
        way, "(thread & ~31ul) + from"
    )
    return {"words": value}, lines, [f"valid ? words[turn][{other}] : {value}", "valid"]


def _vote(instruction: Instruction, sources: list[str]) -> _Parts:
    holds, mask = sources
    ayes, noes = (f"(lanes({_FLAGS}, {bit}) & {mask})" for bit in (0, 1))
    answers = {"ballot": ayes, "any": ayes, "all": f"!{noes}", "uni": f"!{ayes} || !{noes}"}
    return {"flags": f"{holds} ? 1 : 2"}, [], [answers[instruction.pick(*answers)]]


def _each_lane(mask: str, statement: str) -> list[str]:
    return [
        f"uint present = lanes({_FLAGS}, 0) & {mask};",
        "for (ulong lane = 0, other = thread & ~31ul; lane < 32; lane++, other++)",
        f"if (present >> lane & 1) {statement};",
    ]


def _match(instruction: Instruction, sources: list[str]) -> _Parts:
    value, mask = sources
    posts = {"flags": "1", "words": f"(uint){value}"}
    if WIDTHS[instruction.types[0]] == 64:
        posts["highs"] = f"{value} >> 32"
    equal = " && ".join(
        f"{array}[turn][other] == {text}" for array, text in posts.items() if array != "flags"
    )
    lines = ["uint same = 0;", *_each_lane(mask, f"same |= (uint)({equal}) << lane")]
    return (
        posts,
        lines,
        ["same"] if instruction.pick("any") else ["same == present ? same : 0", "same == present"],
    )


def _reduce(instruction: Instruction, sources: list[str]) -> _Parts:
    (value, mask), op = sources, instruction.pick(*_REDUCTIONS)
    if not op or instruction.types[0] == "f32":
        raise unsupported(instruction)
    element = "uint" if op == "add" else c_type(instruction.types[0])
    step = _REDUCTIONS[op].format("total", f"({element})words[turn][other]")
    lines = [f"{element} total = {value};", *_each_lane(mask, f"if (other != thread) total = {step}")]
    return {"flags": "1", "words": value}, lines, ["total"]


_WARP_OPS = {"shfl": _shuffle, "vote": _vote, "match": _match, "redux": _reduce}
