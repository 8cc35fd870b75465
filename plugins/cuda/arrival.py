"""Lets the last of several programs finish their shared work, which saves a launch."""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Call after storing this program's part. Nobody waits, so no order of programs can deadlock.

    The one that gets true may load the others' parts, with the `.cg` modifier so as to pass by its
    own L1 cache. It reads them in a fixed order, so the bits do not depend on who came last.
    """
    tl.debug_barrier()  # one thread does the atomic; it must publish the stores of all
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    if last:
        tl.store(counter, 0)  # ready for the next launch
    return last
