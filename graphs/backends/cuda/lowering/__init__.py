"""Turns programs into launches: each op's kernels, constants and grids.

An op is lowered from its own fields, and from how the ops before it left its inputs. Launches
share a kernel, or a tuning site, exactly when all that is compiled into it is the same.
"""

from graphs.backends.cuda.launches import Kernel, Launch, Launches
from graphs.backends.cuda.lowering.mixers import Mixers
from graphs.backends.cuda.lowering.products import Products
from graphs.backends.cuda.lowering.rounds import Rounds
from graphs.program import ops
from graphs.program.ops import Program
from graphs.spec import Spec


def lower(
    spec: Spec, programs: dict[str, Program], arch: str
) -> tuple[Launches, dict[str, Kernel]]:
    lowering = Lowering(spec, arch)
    launches = {
        name: [launch for op in program for launch in lowering.launches(op)]
        for name, program in programs.items()
    }
    return Launches(launches, lowering.sites, lowering.overlaps, lowering.scratch), lowering.kernels


class Lowering(Rounds, Products, Mixers):
    def launches(self, op: ops.Op) -> list[Launch]:
        """Takes a program's ops in their order."""
        self._launches = []
        if hasattr(Rounds, f"_{ops.op_name(op)}"):  # those are the ops that write rows
            self._shares = {}
        getattr(self, f"_{ops.op_name(op)}")(op)
        return self._launches
