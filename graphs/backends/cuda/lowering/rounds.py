"""Lowers the ops that lay out a round, sample its tokens and judge them."""

from graphs.backends.cuda import tiling
from graphs.backends.cuda.lowering.launching import Arguments, Launching, Pointer
from graphs.backends.cuda.tiling import power_of_two
from graphs.program import ops


class Rounds(Launching):
    def _begin(self, op: ops.Begin) -> None:
        # A program that reads prompts is sized for the widest round, and seldom holds it.
        self._sparse = op.pieces is not None or op.count > tiling.TALLEST
        self._spare_rows = op.batch * self._spec.ks[-1] if op.sampled else 0
        warps = 8 if op.pieces else 1
        self._launch(
            "begin.begin",
            (op.batch,),
            warps,
            **self._pointers(op, "plan pieces prompt requests lanes rows moves sampled"),
            **self._pointers(op, "draft_rows draft_sampled draft_moves"),
            count=op.count,
            samples=op.samples if op.sampled else op.count,
            steps=op.steps,
            tree=op.tree,
            LANES=max(32, power_of_two(self._buffers[op.plan].shape[0])),
            BLOCK=32 * warps,
        )

    def _anchor(self, op: ops.Anchor) -> None:
        sizes = {name: getattr(op, name) for name in ("behind", "width", "first", "mask")}
        pointers = self._pointers(op, "lanes rows sampled block")
        self._launch("anchor.anchor", (op.batch,), 1, **pointers, **sizes)

    def _leaves(self, op: ops.Leaves) -> None:
        rows, vocab = op.batch * op.steps, self._buffers[op.scores].shape[1]
        blocks = tiling.vocabulary(vocab)
        self._launch(
            "leaves.leaves",
            (rows, blocks.number),
            8,
            **self._pointers(op, "lanes requests rows scores"),
            **self._winners(rows, blocks),
            steps=op.steps,
            VOCAB=vocab,
            BLOCK=blocks.size,
            SLOTS=blocks.slots,
        )

    def _follow(self, op: ops.Follow) -> None:
        pointers = self._pointers(op, "prompt kept ends rows moves lanes requests results")
        sizes = {"batch": op.batch, "count": op.count, "LANES": max(32, power_of_two(op.slots))}
        self._launch("follow.follow", (op.slots,), 1, **pointers, **sizes)

    def _sample(self, op: ops.Sample) -> None:
        rows, vocab = op.count, self._buffers[op.scores].shape[1]
        blocks = tiling.vocabulary(vocab)
        each: Arguments = {
            **self._pointers(op, "sampled lanes requests scores"),
            "step": op.step or 0,
            "DRAFT": op.step is not None,
            "VOCAB": vocab,
            "BLOCK": blocks.size,
            "SLOTS": blocks.slots,
        }
        findings: Arguments = {
            "summaries": self._summaries(rows, blocks),
            "maxima": self._scratch("maxima", rows * blocks.number * tiling.GROUPS),
            "GROUPS": tiling.GROUPS,
        }
        inputs: Arguments = {**self._pointers(op, "rows logits columns counts bias masks")}
        inputs["WIDTH"] = self._buffers[op.logits].shape[1]
        self._launch("sample.score", (rows, blocks.number), 8, **each, **findings, **inputs)
        self._launch(
            "sample.summarise",
            (rows,),
            8,
            **each,
            **findings,
            draws=self._pointer(op.draws),
            kept=self._scratch("partials", rows * vocab),  # as large as the logits, so it is shared
            TILE=blocks.search_tile,
        )
        self._launch(
            "sample.draw",
            (rows, blocks.number),
            8,
            **each,
            **self._pointers(op, "rows draws draft_scores draft_draws"),
            **self._winners(rows, blocks),
        )

    def _winners(self, rows: int, blocks: tiling.Blocks) -> Arguments:
        winners = self._scratch("winners", rows * 2 * blocks.slots)
        return {"winners": winners, "arrivals": self._scratch("arrivals", rows, "i32")}

    def _summaries(self, rows: int, blocks: tiling.Blocks) -> Pointer:
        return self._scratch("summaries", rows * tiling.FINDINGS * blocks.slots)

    def _verify(self, op: ops.Verify) -> None:
        width = self._buffers[op.page_table].shape[1]
        self._launch(
            "verify.verify",
            (op.batch,),
            1,
            **self._pointers(op, "lanes rows scores draws draft_scores draft_draws page_table"),
            **self._pointers(op, "requests counts moves draft_moves results"),
            VOCAB=self._buffers[op.scores].shape[1],
            TABLE_WIDTH=width,
            BLOCK=min(512, max(32, power_of_two(width))),
        )

    def _report(self, op: ops.Report) -> None:
        vocab = self._buffers[op.logits].shape[1]
        blocks = tiling.vocabulary(vocab)
        self._launch(
            "report.report",
            (op.count,),
            8,
            **self._pointers(op, "sampled prompt lanes requests results logits draws logprobs"),
            summaries=self._summaries(op.count, blocks),
            VOCAB=vocab,
            BLOCK=blocks.size,
            SLOTS=blocks.slots,
        )
