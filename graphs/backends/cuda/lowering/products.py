"""Lowers products, experts, and the ops around them that work on whole rows."""

import math

from graphs.backends.cuda import pipelines, tiling
from graphs.backends.cuda.launches import LIBRARY, Choice
from graphs.backends.cuda.lowering.launching import Arguments, Launching, Pointer
from graphs.backends.cuda.packing import scales_of
from graphs.backends.cuda.tiling import TILE, ceil_div, power_of_two
from graphs.errors import UserError
from graphs.models.quantize import GROUPS
from graphs.models.weights import Weight
from graphs.program import ops
from plugins.records import Epilogue


def _uses_warpgroups(weight: Weight) -> bool:
    """Other formats are converted in registers, which Triton 3.6 overwrites while a pipelined
    warpgroup product is still reading them.
    """
    return weight.format == "bf16"


class Products(Launching):
    def _norm_parts(self, residual: str, type: str) -> tuple[Pointer, Arguments]:
        """Where the residual times a norm's weight is kept, and its sums of squares."""
        rows, hidden = self._buffers[residual].shape
        sums = power_of_two(ceil_div(hidden, TILE))
        squares: Arguments = {"squares": self._scratch("squares", rows * sums), "SQUARES": sums}
        return self._scratch("weighted", rows * hidden, type), squares

    def _begin_norm(self, op: ops.Embed | ops.Linear | ops.Add) -> Arguments:
        """Whoever writes the residual does half of the norm that reads it."""
        assert op.next_norm
        self._begun_norm = (op.out, op.next_norm, self._input_type(op.reader))
        weighted, squares = self._norm_parts(op.out, self._input_type(op.reader))
        return {"next_norm": self._pointer(op.next_norm), "next_x": weighted, **squares}

    def _product_input(self, op: ops.Linear) -> Arguments:
        type = self._input_type(op.weight)
        if op.norm is None:
            assert self.type_of(op.x) == type, f"the writer of {op.x} names another reader"
            return {"x": self._pointer(op.x), "EPS": None, "squares": None, "SQUARES": None}
        assert self._begun_norm == (op.x, op.norm, type), f"no op has begun {op.norm}"
        assert not op.next_norm, "the two norms would share their scratch"
        weighted, squares = self._norm_parts(op.x, type)
        return {"x": weighted, "EPS": op.eps, **squares}

    def _scales(self, weight: str) -> Pointer | None:
        scaled = self._weights[weight].format in GROUPS
        return Pointer(scales_of(weight), "i32") if scaled else None

    def _norm(self, op: ops.Norm) -> None:
        self._narrowed[op.out], width = self._input_type(op.reader), self._buffers[op.x].shape[1]
        self._launch(
            "norm.norm",
            (op.count,),
            8,
            **self._pointers(op, "rows x out norm"),
            column=op.column,
            WIDTH=width,
            STRIDE=self._buffers[op.out].shape[1],
            EPS=op.eps,
            BLOCK=min(4096, power_of_two(width)),
        )

    def _embed(self, op: ops.Embed) -> None:
        self._narrowed[op.out] = self._input_type(None if op.next_norm else op.reader)
        self._launch(
            "embed.embed",
            (op.count,),
            8,
            **self._pointers(op, "rows table out"),
            **self._whole_rows(op),
            scales=self._scales(op.table),
            FORMAT=self._weights[op.table].format,
        )

    def _add(self, op: ops.Add) -> None:
        self._launch(
            "add.add",
            (op.count,),
            8,
            **self._pointers(op, "rows x out shares norm factor"),
            **self._whole_rows(op),
            PAIRS=self._buffers[op.shares].shape[1] if op.shares else 1,
            EPS=op.eps,
        )

    def _whole_rows(self, op: ops.Embed | ops.Add) -> Arguments:
        """For a kernel in which one program writes a row of the residual."""
        hidden = self._buffers[op.out].shape[1]
        unnormed: Arguments = {"next_norm": None, "next_x": None, "squares": None}
        unnormed["SQUARES"] = power_of_two(ceil_div(hidden, TILE))
        sizes: Arguments = {"SCALE": op.scale, "HIDDEN": hidden, "TILE": TILE}
        return (self._begin_norm(op) if op.next_norm else unnormed) | sizes

    def _gate(self, op: ops.Gate) -> None:
        self._narrowed[op.out], width = self._input_type(op.reader), self._buffers[op.x].shape[1]
        block = min(1024, power_of_two(width))
        self._launch(
            "gate.gate",
            (op.count, ceil_div(width, block)),
            4,
            **self._pointers(op, "rows x gate out"),
            WIDTH=width,
            STRIDE=self._buffers[op.gate].shape[1],
            GELU=op.gelu,
            BLOCK=block,
        )

    def _gather(self, op: ops.Gather) -> None:
        self._narrowed[op.out] = self.type_of(op.x)
        width = math.prod(self._buffers[op.x].shape[1:])
        block = min(1024, power_of_two(width))
        grid, pointers = (op.count, ceil_div(width, block)), self._pointers(op, "rows x out")
        self._launch("gather.gather", grid, 4, **pointers, WIDTH=width, BLOCK=block)

    def _linear(self, op: ops.Linear) -> None:
        weight, width = self._weights[op.weight], self._buffers[op.out].shape[1]
        if op.count * weight.shape[0] >= 2**31:  # kernels index activations in 32 bits
            raise UserError(
                f"{op.count:,} rows of {weight.shape[0]:,} outputs are too many for the cuda back "
                "end; lower --batch or --k"
            )
        tiles, read = tiling.product(weight), self._product_input(op)
        if op.epilogue not in (Epilogue.ADD, Epilogue.ADD_SILU):  # a residual stays in fp32
            self._narrowed[op.out] = self._input_type(None if op.next_norm else op.reader)
        library = self._spec.numerics == "fast" and weight.format == "bf16"
        parts = tiles.splits if tiles.splits > 1 or library else 0
        padded = ceil_div(weight.shape[0], tiling.WIDEST) * tiling.WIDEST
        arguments: Arguments = {
            **self._pointers(op, "rows weight bias out"),
            "scales": self._scales(op.weight),
            **read,
            **(self._begin_norm(op) if op.next_norm else {"next_norm": None, "next_x": None}),
            "partials": self._scratch("partials", op.count * padded * parts),
            "arrivals": self._scratch("arrivals", ceil_div(op.count, 8) * tiles.columns, "i32"),
            "count": op.count,
            "sparse": self._sparse,
            "ahead": tiles.ahead,
            "INPUTS": weight.shape[1],
            "OUTPUTS": width,
            "END": int(op.epilogue),
            "LIMIT": op.limit,
            "SCALE": op.scale,
            "SPAN": tiles.span,
            "FORMAT": weight.format,
        }
        spare = self._spare_rows if op.count > self._spare_rows + self._spec.slots else 0
        height, offered = pipelines.offered(weight, op.count - spare, self._arch)
        choices = self._product_choices(weight, offered, arguments, library)
        kind = f"{weight.shape[0]}x{weight.shape[1]}-{weight.format}/{height}"
        self._add_tuned(
            kind, choices, (ceil_div(op.count, 16), tiles.columns, tiles.splits), arguments
        )

    def _product_choices(
        self, weight: Weight, offered: list[pipelines.Pipeline], arguments: Arguments, library: bool
    ) -> dict[str, Choice]:
        choices, splits = {}, tiling.product(weight).splits
        for one in offered:
            walk: Arguments = {"ROWS": one.rows, "WIDTH": one.width, "STEP": one.step}
            walk |= {"SPLITS": 1, "SPANS": splits} if one.alone else {"SPLITS": splits, "SPANS": 1}
            walk["STAGES"] = one.stages
            key = self._kernel(
                "linear.linear",
                arguments | walk,
                one.warps,
                one.stages,
                _uses_warpgroups(weight),
                one.resident,
            )
            choices[one.name] = Choice(key, one.rows, tiles=one.width // TILE, alone=one.alone)
        if library:
            epilogue: Arguments = {"weight": None, "ROWS": 16, "WIDTH": TILE, "STEP": 0}
            epilogue |= {"SPLITS": 1, "SPANS": 1, "STAGES": 1}
            key = self._kernel("linear.linear", arguments | epilogue, 4)
            choices[LIBRARY] = Choice(key, 16, (weight.shape[0], weight.shape[1]), alone=True)
        return choices

    def _route(self, op: ops.Route) -> None:
        each, experts = op.active + op.shared, op.experts + op.shared
        self._launch(
            "route.route",
            (op.count,),
            1,
            **self._pointers(op, "rows scores routes shares factors"),
            EXPERTS=op.experts,
            ACTIVE=op.active,
            PAIRS=each,
            STRIDE=self._buffers[op.scores].shape[1],
            RENORMALISE=op.renormalise,
            BLOCK=max(32, power_of_two(experts)),
        )
        tiles = tiling.pair_tiles(op.count * each, experts)
        self._launch(
            "route.deal",
            (experts,),
            4,
            routes=self._pointer(op.routes),
            members=self._scratch("members", tiles * tiling.PAIRS, "i32"),
            pairs=op.count * each,
            tiles=tiles,
            EXPERTS=power_of_two(experts),
            ROWS=tiling.PAIRS,
            BLOCK=32,
        )

    def _experts(self, op: ops.Experts) -> None:
        weight, each = self._weights[op.weight].one_expert, self._buffers[op.routes].shape[1]
        assert self.type_of(op.x) == self._input_type(op.weight)
        self._narrowed[op.out] = self._input_type(op.reader)
        tiles, walk = tiling.pair_tiles(op.count * each, op.experts), pipelines.usual(weight)
        arguments: Arguments = {
            **self._pointers(op, "routes x weight bias out"),
            "members": self._scratch("members", tiles * tiling.PAIRS, "i32"),
            "scales": self._scales(op.weight),
            "FAN": each if weight.gated else 1,
            "INPUTS": weight.shape[1],
            "OUTPUTS": self._buffers[op.out].shape[1],
            "END": int(op.epilogue),
            "LIMIT": op.limit,
            "SPAN": ceil_div(weight.shape[1], walk.step) * walk.step,
            "ROWS": tiling.PAIRS,
            "STEP": walk.step,
            "STAGES": walk.stages,
            "FORMAT": weight.format,
        }
        key = self._kernel(
            "experts.experts", arguments, walk.warps, walk.stages, _uses_warpgroups(weight)
        )
        self._append(key, (tiles, ceil_div(weight.shape[0], TILE)), arguments)
