"""Small spans ride with the kernel that tends the guards, which saves a call to CUDA for each."""

from gpusched.protocol.jobs import SMALL_BYTES
from gpusched_worker.device import CHORE, CHORE_ALIGNMENT
from gpusched_worker.layout import Layout
from gpusched_worker.mappings import Mappings


class Riders:
    before = after = b""  # chores, around the launches
    has_uploads = False

    def take_from(self, layout: Layout, mappings: Mappings) -> None:
        """Chores run in any order, so a span with guards inside it stays."""
        spans, layout.spans = layout.spans, []
        for span in spans:
            size, source, target = span.size, span.source, span.target
            if (
                size <= SMALL_BYTES
                and not (source | target) % CHORE_ALIGNMENT
                and (not source or (source := mappings.pinned_address(source, size)))
                and (not target or size == span.first_size)
                and (not target or (target := mappings.pinned_address(target, size)))
            ):
                self.before += CHORE.pack(span.address, source, size, 0, 0)
                self.has_uploads |= bool(source and size)
                if target and size:
                    self.after += CHORE.pack(target, span.address, size, 0, 0)
            else:
                layout.spans.append(span)
