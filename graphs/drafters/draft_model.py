"""A smaller model with the target's tokenizer, which drafts a token at a time."""

from collections.abc import Iterator
from typing import Self

from graphs.drafters.drafter import Drafter
from graphs.errors import UserError
from graphs.models.forward import forward
from graphs.models.layout import draw_buffers, pass_buffers
from graphs.models.model import Model
from graphs.models.rows import Rows
from graphs.program.buckets import Bucket, Role
from graphs.program.buffers import FLOAT, Buffer
from graphs.program.ops import Halt, Op


class DraftModel(Drafter, frozen=True, tag="model"):
    halts: bool = False  # whether a round may stop short of K

    def for_target(self, target: Model) -> Self:
        if self.architecture.recurrent:
            raise UserError(
                f"{self.name} has DeltaNet layers, so it cannot be a draft model; use --draft mtp"
            )
        return super().for_target(target)

    def buffers(self, role: Role, widest: Bucket) -> dict[str, Buffer]:
        passing = pass_buffers(role, self.architecture, widest.rows, samples=widest.batch)
        if self.halts:
            passing["draft.budget"] = Buffer((1,), FLOAT)  # written by the host
            passing["draft.surprisal"] = Buffer((widest.batch,), FLOAT)
        return passing | draw_buffers(role, widest.samples, self.architecture.vocab)

    def propose(self, bucket: Bucket) -> Iterator[Op]:
        sampled = Rows("draft.sampled", bucket.batch)
        for step in range(bucket.k):
            # After a fully accepted round it is two tokens behind, so its first step has two rows.
            rows = sampled if step else Rows("draft.rows", 2 * bucket.batch)
            yield from forward("draft", self.architecture, bucket.batch, rows, sampled)
            yield self.sample(bucket.batch, step)
            if self.halts and step + 1 < bucket.k:
                copies = "target.sampled" if bucket.prompt else None
                yield Halt(batch=bucket.batch, step=step, sampled=copies)

    def ingest(self, bucket: Bucket, slots: int) -> Iterator[Op]:
        if bucket.drafted:
            yield from self._commit(bucket.batch * (bucket.k + 1))

    def catch_up(self, batch: int, rows: int) -> Iterator[Op]:
        yield from forward("draft", self.architecture, batch, Rows("draft.rows", rows), None)
        yield from self._commit(rows)

    def _commit(self, entries: int) -> list[Op]:
        return [cache.commit("draft.moves", entries) for cache in self.caches("draft")]
