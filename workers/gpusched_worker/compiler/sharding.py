"""Rewrites a kernel's PTX to run a range of its grid's blocks.

The source is not compiled again with other macros, so the arithmetic stays the same to the bit,
and inline PTX and libraries' headers see the whole grid too.
"""

import re
from functools import partial
from string import Template

from gpusched.protocol.kernels import Binary
from gpusched_worker import shard_table
from gpusched_worker.compiler import nvrtc, toolkit
from gpusched_worker.compiler.cubin import Cubin
from gpusched_worker.compiler.ptx import Instruction, Ptx

_GRID_REGISTER = re.compile(r"%(n?)ctaid\.([xyz])")
_CHECK = Template((toolkit.OWN_HEADERS / "checked_access.ptx").read_text())
_FULL_BLOCK, _FULL_OCCUPANCY = 64, 32  # registers a thread


def assemble(path: str, ptx: Ptx, whole: Binary, target: str, is_checked: bool) -> bytes:
    variables = ptx.spaces()

    def rewrite(instruction: Instruction) -> str:
        if _GRID_REGISTER.search(instruction.operands):
            return _in_whole_grid(instruction)
        if is_checked and "prefetch" in instruction.opcode:
            return ""
        return _checked(instruction, variables) if is_checked else str(instruction)

    size = shard_table.TABLE_BYTES if is_checked else shard_table.HEAD.size
    table = rf"\g<0>\n.visible .const .align 16 .b8 {shard_table.SYMBOL}[{size}];"
    text = re.sub(r"\.address_size\s+64", table, ptx.rewritten(rewrite), count=1)
    link = partial(nvrtc.assemble, path, text, target)
    # A shard keeps the kernel's occupancy, and a checked one still fits every block that it did.
    # The limit is given only where it is needed, since the assembler takes it as an invitation.
    most = max(-(-whole.info.registers // 8) * 8, _FULL_BLOCK if is_checked else _FULL_OCCUPANCY)
    is_within = Cubin(image := link()).resources(whole.symbol)["registers"] <= most
    return image if is_within else link(f"-maxrregcount={most}")


def _in_whole_grid(instruction: Instruction) -> str:
    ((is_size, axis),) = _GRID_REGISTER.findall(instruction.operands)
    place = f"[{shard_table.SYMBOL}+{4 * 'xyz'.index(axis) + (12 if is_size else 0)}]"
    lines = [".reg .b32 %gs_whole, %gs_local;", f"ld.const.u32 %gs_whole, {place};"]
    if not is_size:
        lines += [f"mov.u32 %gs_local, %ctaid.{axis};", "add.u32 %gs_whole, %gs_whole, %gs_local;"]
    operands = _GRID_REGISTER.sub("%gs_whole", instruction.operands)
    return _scoped(*lines, str(instruction._replace(operands=operands)))


def _checked(instruction: Instruction, variables: dict[str, str]) -> str:
    if not (access := instruction.global_access()) or access.address[1] in variables:
        return str(instruction)
    address, operands = access.address, instruction.operands
    check = _CHECK.substitute(
        base=address[1],
        offset=address[2] or 0,
        width=access.width,
        low=112 if access.writes else 96,
        span=120 if access.writes else 104,
        writes=int(access.writes),
        guard=instruction.guard or "%gs_go",
    )
    guard = instruction.guard if instruction.name == "ld" else "%gs_go"
    operands = f"{operands[: address.start()]}[%gs_real]{operands[address.end() :]}"
    return _scoped(check, str(Instruction(guard, instruction.opcode, operands)))


def _scoped(*lines: str) -> str:
    return "\n".join(["{", *lines, "}"])
