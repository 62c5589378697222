"""The text of `gpusched inspect`."""

from gpusched.protocol.kernels import Inspection, KernelReport


def describe(found: Inspection) -> str:
    parts = [_kernel(report, found.architecture) for report in found.kernels]
    parts += [
        f"{name}<...> is a template. Name it with its arguments to inspect it."
        for name in found.templates
    ]
    return "\n\n".join(parts) or "The file has no __global__ function."


def _kernel(report: KernelReport, architecture: str) -> str:
    info = report.info
    lines = [
        f"{info.signature} on {architecture}",
        f"  registers      {info.registers} a thread",
        f"  spills         {info.spilled_bytes:,} bytes",
        f"  local memory   {info.local_bytes:,} bytes a thread",
        f"  shared memory  {info.static_shared:,} bytes a block, and any dynamic",
        f"  largest block  {report.largest_block:,} threads",
        *(f"  variable       {variable.type.name} {variable.name}" for variable in info.variables),
        "",
        "  block  blocks at once  occupancy  limited by",
    ]
    for row in report.occupancy:
        limit = "" if row.fraction == 1 else " and ".join(row.limited_by)
        share = f"{row.fraction:.0%}" if row.blocks else "no launch"
        lines.append(f"  {row.block:>5}  {row.blocks:>14}  {share:>9}  {limit}".rstrip())
    return "\n".join(lines)
