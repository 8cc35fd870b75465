"""The forward pass, written once. Running this code computes nothing: it yields ops."""

from collections.abc import Collection, Iterator
from functools import partial

from graphs.models.architecture import Architecture
from graphs.models.feed_forward import output_and_mlp
from graphs.models.layout import places
from graphs.models.mixers import mix, write_branch
from graphs.models.rows import Rows, gather, linear, rms_norm
from graphs.models.weights import head_weight
from graphs.program.buckets import Role
from graphs.program.ops import Embed, Op
from plugins.records import Epilogue


def tap_buffer(layers: int) -> str:
    """The target's residual after so many layers, for every row. After all, it is normed."""
    return f"target.tap.{layers}"


def forward(
    role: Role,
    model: Architecture,
    batch: int,
    rows: Rows,
    sampled: Rows | None,
    taps: Collection[int] = (),
) -> Iterator[Op]:
    """Writes the branch for `rows`, which up to `batch` lanes share, and logits for `sampled`."""
    residual, last = f"{role}.residual", len(model.layers) - 1
    # What reads the residual before each layer, and after the last: a norm, and then a matrix.
    readers = [(f"{role}.{index}.attn_gain", f"{role}.{index}.qkv") for index in range(last + 1)]
    readers.append((f"{role}.final_gain", f"{role}.{head_weight(model)}"))
    embed = partial(Embed, rows=rows.name, count=rows.size, table=f"{role}.embed")
    yield embed(
        out=residual, scale=model.embed_scale, next_norm=readers[0][0], reader=readers[0][1]
    )
    for index, at in enumerate(places(role, model)):
        if index in taps:
            yield gather(rows, residual, tap_buffer(index))
        yield from write_branch(role, model, index, rows)
        if index == last and sampled is None:
            return
        yield from mix(role, model, index, batch, rows)
        if index < last:
            after = readers[index + 1]
            yield from output_and_mlp(role, model, index, rows, at.attended, residual, after)
    assert sampled
    finish = _last_layer_with_tokens if model.layers[last].own_input else _last_layer
    yield from finish(role, model, rows, sampled, readers[-1], last + 1 in taps)


def _last_layer(
    role: Role, model: Architecture, rows: Rows, sampled: Rows, head: tuple[str, str], tapped: bool
) -> Iterator[Op]:
    """From its attention on. Unless it is `tapped`, only the rows that sample go on."""
    last = len(model.layers) - 1
    attended, residual = places(role, model)[last].attended, f"{role}.residual"
    rest = partial(output_and_mlp, role, model, last, after=head)
    narrowed = (f"{role}.sampled_attended", f"{role}.sampled_residual")
    if sampled != rows:
        yield from map(partial(gather, sampled), (attended, residual), narrowed)
    if tapped or sampled == rows:
        yield from rest(rows, attended, residual)
    if tapped:
        yield rms_norm(rows, model.eps, residual, tap_buffer(last + 1), head[0])
    if sampled != rows:
        # Again, even if all rows just did: a back end may fuse the last norm into the product.
        yield from rest(sampled, *narrowed)
        residual = narrowed[1]
    yield _logits(role, model, sampled, residual, *head)


def _last_layer_with_tokens(
    role: Role, model: Architecture, rows: Rows, sampled: Rows, head: tuple[str, str], tapped: bool
) -> Iterator[Op]:
    """All rows go through one that looks up their tokens: the copies that sample lack drafts'."""
    last, (norm, matrix), normed = len(model.layers) - 1, head, f"{role}.normed"
    attended, residual = places(role, model)[last].attended, f"{role}.residual"
    yield from output_and_mlp(role, model, last, rows, attended, residual, (None, None))
    if tapped:
        yield rms_norm(rows, model.eps, residual, tap_buffer(last + 1), norm)
    if sampled != rows:
        yield gather(sampled, residual, residual := f"{role}.sampled_residual")
    yield rms_norm(sampled, model.eps, residual, normed, norm, matrix)
    yield _logits(role, model, sampled, normed, None, matrix)


def _logits(
    role: Role, model: Architecture, sampled: Rows, x: str, norm: str | None, matrix: str
) -> Op:
    return linear(sampled, matrix, bias=False)(
        x=x,
        norm=norm,
        eps=model.eps,
        out=f"{role}.logits",
        scale=model.logit_scale,
        epilogue=Epilogue.SOFTCAP if model.logit_cap else Epilogue.STORE,
        limit=model.logit_cap,
    )
