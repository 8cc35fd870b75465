"""Lowers attention and DeltaNet, and the commits of what they keep."""

from msgspec.structs import replace

from graphs.backends.cuda import tiling
from graphs.backends.cuda.lowering.launching import Arguments, Launching, Pointer
from graphs.backends.cuda.tiling import ceil_div, power_of_two
from graphs.program import ops
from plugins.records import SPLIT


class Mixers(Launching):
    def _rope(self, op: ops.Rope) -> None:
        _, entries, _, kv_heads, _ = self._buffers[op.branch].shape if op.branch else [0] * 5
        heads = self._buffers[op.query].shape[1] if op.query else 0
        dim = self._weights[op.table].shape[1]
        if op.query:
            self._narrowed[op.query] = "fp16"
        self._launch(
            "rope.rope",
            (op.count, ceil_div(heads + 2 * kv_heads, tiling.ROPE_HEADS)),
            4,
            **self._pointers(op, "rows qkv table query_norm key_norm query branch"),
            layer_entry=op.layer * entries,
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            STRIDE=self._buffers[op.qkv].shape[1],
            VALUE_NORM=op.value_norm,
            EPS=op.eps,
            PADDED_DIM=power_of_two(dim),
            BLOCK=tiling.ROPE_HEADS,
        )

    def _attention(self, op: ops.Attention) -> None:
        layers, entries, _, kv_heads, dim = self._buffers[op.branch].shape
        heads, padded = self._buffers[op.query].shape[1], max(16, power_of_two(dim))
        self._narrowed[op.out] = self._input_type(op.reader)
        plain = self.type_of(op.pool) == "fp16" and not (op.block or op.window)
        walk = tiling.attending(padded, self._arch, plain)
        splits, group = ceil_div(self._spec.max_context, SPLIT), heads // kv_heads
        across, height = kv_heads * ceil_div(group, walk.queries), max(1, walk.queries // group)
        tiles, wanted = tiling.query_tiles(op.count, op.batch, height), tiling.shares(across)
        most, part_words = min(tiles + wanted, tiles * splits), heads * (padded + 4)
        room = min(op.count * splits, tiling.PARTS_BYTES // (4 * part_words)) * (splits > 1)
        sight: Arguments = {
            "WHOLE": op.block,
            "SEEN": op.window,
            "ANCHORED": op.anchored and op.window is not None,
            "FIRST_SPLIT": op.first_split,
        }
        dealing: Arguments = {"HEIGHT": height, "wanted": wanted, "room": room}
        arguments: Arguments = {
            "shares": self._share_out(op, most, dealing | sight),
            **self._pointers(op, "query pool branch page_table sinks out"),
            "partials": self._scratch("partials", room * part_words),
            "arrivals": self._scratch("arrivals", (most + 1) * across, "i32"),
            "layer": op.layer,
            "layer_entry": op.layer * entries,
            "LAYERS": layers,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "DIM": dim,
            "PADDED_DIM": padded,
            **self._pages(op),
            "QUERIES": walk.queries,
            "BLOCK": walk.block,
            **sight,
        }
        groups = self._arch == "sm_90"  # two accumulators in sm_100's tensor memory would spill
        key = self._kernel("attention.attention", arguments, walk.warps, walk.stages, groups)
        self._append(key, (across, most), arguments)
        # It reads its share before it waits, so the first of a pass cannot start early.
        self._launches[-1] = replace(self._launches[-1], waits=len(self._launches) > 1)

    def _share_out(self, op: ops.Attention, most: int, settings: Arguments) -> Pointer:
        """Only the first of a pass's layers that attend alike adds a launch."""
        settings |= {"rows": self._pointer(op.rows), "count": op.count}
        if (key := repr((most, settings))) not in self._shares:
            name, words = f"shares.{len(self._shares)}", (most + 1) * tiling.SHARE_WORDS
            shares = self._shares[key] = self._scratch(name, words, "i32")
            self._launch("shares.share_out", (1,), 8, shares=shares, **settings, BLOCK=256)
        return self._shares[key]

    def _commit(self, op: ops.Commit) -> None:
        layers, entries, _, kv_heads, dim = self._buffers[op.branch].shape
        self._launch(
            "commit.commit",
            (op.count, layers),
            4,
            **self._pointers(op, "moves branch pool page_table"),
            ENTRIES=entries,
            KV_HEADS=kv_heads,
            DIM=dim,
            **self._pages(op),
            BLOCK=min(2048, power_of_two(2 * kv_heads * dim)),
        )

    def _pages(self, op: ops.Attention | ops.Commit) -> Arguments:
        width = self._buffers[op.page_table].shape[1]
        return {"TABLE_WIDTH": width, "FIRST_PAGE": op.sliding * width // 2}

    def _convolve(self, op: ops.Convolve) -> None:
        layers, entries, channels = self._buffers[op.inputs].shape
        heads = self._weights[op.log_rate].shape[0]
        self._launch(
            "convolve.convolve",
            (op.count, ceil_div(channels, op.key_dim)),
            1,
            **self._pointers(op, "rows x kernel log_rate step_bias tail inputs steps"),
            layer=op.layer,
            LAYERS=layers,
            ENTRIES=entries,
            TAPS=self._weights[op.kernel].shape[0],
            CHANNELS=channels,
            HEADS=heads,
            KEY_HEADS=op.key_heads,
            KEY_DIM=op.key_dim,
            STRIDE=self._buffers[op.x].shape[1],
            BLOCK=max(32, power_of_two(max(op.key_dim, heads))),
        )

    def _recur(self, op: ops.Recur) -> None:
        _, layers, heads, key_dim, value_dim = self._buffers[op.state].shape
        _, entries, width = self._buffers[op.steps].shape
        self._narrowed[op.out] = self._input_type(op.reader)
        arguments: Arguments = {
            **self._pointers(op, "x steps state norm out"),
            "LAYERS": layers,
            "ENTRIES": entries,
            "HEADS": heads,
            "KEY_HEADS": (width - heads * (value_dim + 2)) // (2 * key_dim),
            "KEY_DIM": key_dim,
            "VALUE_DIM": value_dim,
            "PADDED_KEY": power_of_two(key_dim),
            "PADDED_VALUE": power_of_two(value_dim),
            "EPS": op.eps,
        }
        self._recurring[op.state] = arguments
        own: Arguments = {"records": self._pointer(op.rows), "count": op.count, "layer": op.layer}
        self._launch("recur.recur", (op.count, heads), 8, **arguments, **own, commits=0)

    def _advance(self, op: ops.Advance) -> None:
        """By the very kernel of the pass before it."""
        (_, layers, heads, *_), moves = self._buffers[op.state].shape, self._pointer(op.moves)
        own: Arguments = {"records": moves, "count": op.count, "layer": 0, "commits": 1}
        self._launch(
            "recur.recur", (op.slots, heads, layers), 8, **self._recurring[op.state], **own
        )
        _, _, kept, channels = self._buffers[op.tail].shape
        block = min(2048, power_of_two(channels))
        self._launch(
            "recur.keep_tail",
            (op.slots, layers, ceil_div(channels, block)),
            4,
            **self._pointers(op, "moves inputs tail"),
            count=op.count,
            ENTRIES=self._buffers[op.inputs].shape[1],
            KEPT=kept,
            CHANNELS=channels,
            BLOCK=block,
        )
