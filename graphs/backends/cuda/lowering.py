"""Turns programs into launches: each op's kernels, constants and grids."""

from typing import NamedTuple

from graphs import ops
from graphs.backends.cuda import tiling
from graphs.backends.cuda.launches import Kernel, Launch, Launches
from graphs.backends.cuda.tiling import TILE, ceil_div, power_of_two
from graphs.buffers import declare
from graphs.ops import Program
from graphs.spec import Spec
from graphs.storage import digest
from graphs.weights import all_weights
from plugins.records import SPLIT, Ending


class _Pointer(NamedTuple):
    name: str
    type: str


_Argument = _Pointer | bool | int | float | str | None


def lower(
    spec: Spec, programs: dict[str, Program], wide: bool
) -> tuple[Launches, dict[str, Kernel]]:
    lowering = Lowering(spec, wide)
    launches = {
        name: [launch for own in lowering.by_op(program) for launch in own]
        for name, program in programs.items()
    }
    return Launches(launches, lowering.scratch), lowering.kernels


class Lowering:
    def __init__(self, spec: Spec, wide: bool) -> None:
        self._spec, self._wide = spec, wide
        self._buffers, self._weights = declare(spec, pages=0), all_weights(spec)
        self._keys: dict[str, str] = {}
        self.kernels: dict[str, Kernel] = {}
        self.scratch: dict[str, int] = {}

    def by_op(self, program: Program) -> list[list[Launch]]:
        self._launches: list[list[Launch]] = []
        self._prefill = not isinstance(program[0], ops.Begin)
        # Whoever writes the residual does half of the next norm, so it needs that norm's gain.
        next_gains: list[str | None] = []
        gain = None
        for op in reversed(program):
            next_gains.append(gain)
            if isinstance(op, ops.Linear) and op.gain:
                gain = op.gain
        for op, self._next_gain in zip(program, reversed(next_gains), strict=True):
            self._launches.append([])
            getattr(self, f"_{ops.op_name(op)}")(op)
        return self._launches

    def _launch(
        self,
        function: str,
        grid: tuple[int, ...],
        warps: int,
        stages: int = 1,
        warpgroups: bool = True,
        /,
        **arguments: _Argument,
    ) -> None:
        """Arguments in capitals, and pointers that are None, are compiled in."""
        types, constants, passed = {}, {}, dict[str, str | int]()
        for name, value in arguments.items():
            if isinstance(value, _Pointer):
                types[name], passed[name] = f"*{value.type}", value.name
            elif name.isupper() or value is None:
                constants[name] = value
            else:
                types[name], passed[name] = "i32", int(value)
        kernel = Kernel(function, types, constants, warps, stages, warpgroups)
        if (spelled := repr(kernel)) not in self._keys:
            self._keys[spelled] = f"{function.partition('.')[2]}-{digest(kernel)[:10]}"
            self.kernels[self._keys[spelled]] = kernel
        x, y, z = (*grid, 1, 1)[:3]
        self._launches[-1].append(Launch(self._keys[spelled], (x, y, z), passed))

    def _pointers(self, op: ops.Op, fields: str) -> dict[str, _Pointer | None]:
        """Some of an op's fields, for a kernel that calls them by the same names."""
        return {field: self._pointer(getattr(op, field)) for field in fields.split()}

    def _pointer(self, name: str | None) -> _Pointer | None:
        return None if name is None else _Pointer(name, self.type_of(name))

    def type_of(self, name: str) -> str:
        """The type in which the kernels hold a weight or a buffer."""
        if name in self._weights:
            return self._weights[name].format
        kind = name.rpartition(".")[2]
        if kind in ("attended", "gated"):
            return self._input_type(name)
        if kind in ("query", "branch", "pool"):
            return "fp16"
        return "fp32" if self._buffers[name].dtype.kind == "f" else "i32"

    def _input_type(self, name: str) -> str:
        """Of a model's matrix products. fp16 has too little range for a residual not yet normed."""
        model = self._spec.draft if name.startswith("draft.") else self._spec.target
        return "bf16" if model and model.format == "bf16" else "fp32"

    def _scratch(self, name: str, words: int, type: str = "fp32") -> _Pointer:
        self.scratch[f"scratch.{name}"] = max(self.scratch.get(f"scratch.{name}", 4), 4 * words)
        return _Pointer(f"scratch.{name}", type)

    def _norm_parts(self, residual: str) -> tuple[_Pointer, _Pointer, int]:
        """Where the residual times a gain and its sums of squares are kept, and how many sums."""
        rows, hidden = self._buffers[residual].shape
        sums = power_of_two(ceil_div(hidden, TILE))
        gained = self._scratch("gained", rows * hidden, self._input_type(residual))
        return gained, self._scratch("squares", rows * sums), sums

    def _begin(self, op: ops.Begin) -> None:
        pointers = self._pointers(op, "plan requests lanes rows draft_rows")
        self._launch("begin.begin", (op.batch,), 1, 1, **pointers, k=op.k)

    def _embed(self, op: ops.Embed) -> None:
        gained, squares, sums = self._norm_parts(op.out)
        self._launch(
            "embed.embed",
            (op.count,),
            8,
            1,
            **self._pointers(op, "rows table out"),
            next_gain=self._pointer(self._next_gain),
            next_x=gained,
            squares=squares,
            HIDDEN=self._buffers[op.out].shape[1],
            TILE=TILE,
            SQUARES=sums,
        )

    def _linear(self, op: ops.Linear) -> None:
        weight, adds = self._weights[op.weight], op.ending == Ending.ADD
        tiles = tiling.product(weight, tall=self._wide and self._prefill and op.count > 16)
        row_tiles, split = ceil_div(op.count, tiles.rows), tiles.splits > 1
        gained, squares, sums = self._norm_parts(op.out if adds else op.x)
        shared = row_tiles * tiles.columns
        self._launch(
            "linear.linear",
            (row_tiles, tiles.columns, tiles.splits),
            4,
            tiles.stages,
            # Other formats are converted in registers, which Triton 3.6 overwrites while a
            # pipelined warpgroup product is still reading them.
            weight.format == "bf16",
            **self._pointers(op, "rows weight bias out"),
            x=gained if op.gain else self._pointer(op.x),
            squares=squares,
            next_gain=self._pointer(self._next_gain) if adds else None,
            next_x=gained if adds else None,
            partials=self._scratch("partials", shared * tiles.splits * tiles.rows * TILE * split),
            arrivals=self._scratch("arrivals", shared, "i32"),
            count=op.count,
            every=op.every,
            INPUTS=weight.shape[1],
            OUTPUTS=self._buffers[op.out].shape[1],
            END=int(op.ending),
            EPS=op.eps if op.gain else None,
            SQUARES=sums,
            SPLITS=tiles.splits,
            SPAN=tiles.span,
            ROWS=tiles.rows,
            TILE=TILE,
            STEP=tiles.step,
            PRECISION="tf32x3" if weight.format == "fp32" else "tf32",
        )

    def _rope(self, op: ops.Rope) -> None:
        _, rows, _, kv_heads, dim = self._buffers[op.branch].shape
        heads = self._buffers[op.query].shape[1]
        self._launch(
            "rope.rope",
            (op.count, ceil_div(heads + 2 * kv_heads, tiling.ROPE_HEADS)),
            4,
            1,
            **self._pointers(op, "rows qkv table query_gain key_gain query branch"),
            layer_row=op.layer * rows,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            EPS=op.eps,
            PADDED_DIM=power_of_two(dim),
            BLOCK=tiling.ROPE_HEADS,
        )

    def _attention(self, op: ops.Attention) -> None:
        layers, rows, _, kv_heads, dim = self._buffers[op.branch].shape
        heads, padded = self._buffers[op.query].shape[1], max(16, power_of_two(dim))
        tiles = op.batch * ceil_div(op.width * heads // kv_heads, tiling.QUERIES)
        splits = ceil_div(self._spec.max_context, SPLIT)
        sharers = tiling.attention_sharers(tiles * kv_heads, splits)
        part = tiling.QUERIES * (padded + 2)
        self._launch(
            "attention.attention",
            (tiles, kv_heads, sharers),
            8,
            5,  # the page table's indirection takes two stages; this leaves K and V two buffers
            **self._pointers(op, "rows query pool branch page_table out"),
            partials=self._scratch("partials", tiles * kv_heads * splits * part * (sharers > 1)),
            arrivals=self._scratch("arrivals", tiles * kv_heads, "i32"),
            width=op.width,
            layer=op.layer,
            layer_row=op.layer * rows,
            LAYERS=layers,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            PADDED_DIM=padded,
            TABLE_WIDTH=self._buffers[op.page_table].shape[1],
            SPLITS=splits,
            QUERIES=tiling.QUERIES,
            BLOCK=64 if padded <= 128 else 32,
        )

    def _sample(self, op: ops.Sample) -> None:
        vocab, blocks = self._spec.vocab, tiling.vocabulary(self._spec.vocab)
        rows = op.batch * (op.k + 1 if op.step is None else 1)
        each: dict[str, _Argument] = {
            **self._pointers(op, "lanes requests scores"),
            "k": op.k,
            "step": op.step or 0,
            "DRAFT": op.step is not None,
            "VOCAB": vocab,
            "BLOCK": blocks.size,
            "SLOTS": blocks.slots,
        }
        findings: dict[str, _Argument] = {
            "summaries": self._summaries(rows),
            "maxima": self._scratch("maxima", rows * blocks.number * tiling.GROUPS),
            "GROUPS": tiling.GROUPS,
        }
        inputs = self._pointers(op, "rows logits counts bias masks")
        self._launch("sample.score", (rows, blocks.number), 8, 1, **each, **findings, **inputs)
        self._launch(
            "sample.summarise",
            (rows,),
            8,
            1,
            **each,
            **findings,
            draws=self._pointer(op.draws),
            kept=self._scratch("kept", rows * vocab),
            TILE=blocks.search_tile,
        )
        self._launch(
            "sample.draw",
            (rows, blocks.number),
            8,
            1,
            **each,
            **self._pointers(op, "rows draws draft_scores draft_draws draft_rows"),
            winners=self._scratch("winners", rows * 2 * blocks.slots),
            arrivals=self._scratch("arrivals", rows, "i32"),
        )

    def _summaries(self, rows: int) -> _Pointer:
        slots = tiling.vocabulary(self._spec.vocab).slots
        return self._scratch("summaries", rows * tiling.FINDINGS * slots)

    def _verify(self, op: ops.Verify) -> None:
        vocab, rows = self._spec.vocab, op.batch * (op.k + 1)
        read = self._pointers(op, "lanes rows scores draws draft_scores draft_draws")
        written = self._pointers(op, "requests counts moves draft_moves results")
        self._launch("verify.verify", (op.batch,), 1, 1, **read, **written, k=op.k, VOCAB=vocab)
        blocks = tiling.vocabulary(vocab)
        self._launch(
            "verify.report",
            (rows,),
            8,
            1,
            **self._pointers(op, "requests results logits draws logprobs"),
            summaries=self._summaries(rows),
            k=op.k,
            VOCAB=vocab,
            BLOCK=blocks.size,
            SLOTS=blocks.slots,
        )

    def _commit(self, op: ops.Commit) -> None:
        layers, rows, _, kv_heads, dim = self._buffers[op.branch].shape
        self._launch(
            "commit.commit",
            (op.width, layers, op.batch),
            4,
            1,
            **self._pointers(op, "moves branch pool page_table"),
            BRANCH_ROWS=rows,
            KV_HEADS=kv_heads,
            DIM=dim,
            TABLE_WIDTH=self._buffers[op.page_table].shape[1],
            BLOCK=min(2048, power_of_two(2 * kv_heads * dim)),
        )
