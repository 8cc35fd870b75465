"""A layer from its mixer's result on: the output product, then an MLP or experts."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from graphs.models.architecture import Activation, Architecture, Experts, Mlp
from graphs.models.layout import places
from graphs.models.rows import Rows, linear, rms_norm
from graphs.program import ops
from graphs.program.buckets import Role
from graphs.program.ops import Add, Embed, Gate, Op, Route
from plugins.records import Epilogue

_GATED: dict[Activation, Epilogue] = {
    "silu": Epilogue.SWIGLU,
    "gelu": Epilogue.GEGLU,
    "clamped": Epilogue.CLAMPED,
}


class Next(NamedTuple):
    """What reads the residual next, and so may be begun by the op that writes it."""

    norm: str | None = None
    matrix: str | None = None


def output_and_mlp(
    role: Role,
    model: Architecture,
    index: int,
    rows: Rows,
    attended: str,
    residual: str,
    after: tuple[str | None, str | None],
) -> Iterator[Op]:
    layer, own = model.layers[index], f"{role}.{index}"
    steps, block = _Steps(role, model, index, rows, residual), layer.feed_forward
    routed = isinstance(block, Experts) and not block.beside
    first = Next(f"{own}.mlp_gain", f"{own}.router" if routed else f"{own}.gate_up")
    output = linear(rows, f"{own}.output", getattr(layer.mixer, "output_bias", False))
    yield from steps.onto_residual(partial(output, x=attended), "attn", first)
    last = Next() if layer.own_input else Next(*after)
    if isinstance(block, Mlp):
        yield steps.gate_up(block)
        yield from steps.onto_residual(steps.down(block), "mlp", last)
    elif block.beside:
        yield from steps.mlp_beside_experts(block, block.beside, last)
    else:
        router = linear(rows, f"{own}.router", block.each.bias)
        yield router(x=residual, norm=first.norm, eps=layer.eps, out=f"{steps.at}.scores")
        yield from steps.experts(block, f"{own}.mlp_gain")
        yield steps.add(f"{steps.at}.pair_results", None, last, shares=f"{steps.at}.shares")
    if layer.own_input:
        yield from steps.own_input(Next(*after))


class _Steps:
    def __init__(
        self, role: Role, model: Architecture, index: int, rows: Rows, residual: str
    ) -> None:
        self._role, self._model, self._layer = role, model, model.layers[index]
        self._own, self.at = f"{role}.{index}", places(role, model)[index].feed
        self._rows, self._residual = rows, residual
        self._normed, self._result = f"{role}.normed", f"{role}.result"
        self._norm = partial(rms_norm, rows, self._layer.eps)

    def onto_residual(self, product: partial[ops.Linear], block: str, then: Next) -> Iterator[Op]:
        if self._layer.post_norms:
            yield product(out=self._result)
            yield self.add(self._result, block, then)
        else:
            added = partial(product, epilogue=Epilogue.ADD, scale=self._layer.residual_scale)
            yield added(out=self._residual, next_norm=then.norm, reader=then.matrix)

    def add(self, x: str, block: str | None, then: Next, shares: str | None = None) -> Add:
        """After the norm of the `block`, if one is named."""
        layer, rows = self._layer, self._rows
        ends = block == ("own" if layer.own_input else "mlp")
        return Add(
            rows=rows.name,
            count=rows.size,
            x=x,
            out=self._residual,
            shares=shares,
            norm=f"{self._own}.post_{block}_gain" if block else None,
            eps=layer.eps,
            scale=layer.residual_scale,
            factor=f"{self._own}.factor" if layer.factor and ends else None,
            next_norm=then.norm,
            reader=then.matrix,
        )

    def gate_up(self, mlp: Mlp) -> Op:
        product = linear(self._rows, f"{self._own}.gate_up", mlp.bias)
        normed = partial(product, x=self._residual, norm=f"{self._own}.mlp_gain")
        gated = partial(normed, out=f"{self.at}.gated", epilogue=_GATED[mlp.activation])
        return gated(eps=self._layer.eps, reader=f"{self._own}.down")

    def down(self, mlp: Mlp) -> partial[ops.Linear]:
        return partial(linear(self._rows, f"{self._own}.down", mlp.bias), x=f"{self.at}.gated")

    def experts(self, block: Experts, norm: str) -> Iterator[Op]:
        """From the router's scores to a result for each pair."""
        rows, at = self._rows, self.at
        up, down = f"{self._own}.experts_up", f"{self._own}.experts_down"
        yield Route(
            rows=rows.name,
            count=rows.size,
            scores=f"{at}.scores",
            routes=f"{at}.routes",
            shares=f"{at}.shares",
            experts=block.count,
            active=block.active,
            shared=block.shared,
            renormalise=block.renormalise,
            factors=f"{self._own}.expert_factors" if block.beside else None,
        )
        yield self._norm(self._residual, self._normed, norm, up)
        stacked = partial(ops.Experts, count=rows.size, experts=block.count + block.shared)
        product, biased = partial(stacked, routes=f"{at}.routes"), block.each.bias
        yield product(
            x=self._normed,
            weight=up,
            bias=f"{up}_bias" if biased else None,
            out=f"{at}.pair_gated",
            epilogue=_GATED[block.each.activation],
            limit=block.limit,
            reader=down,
        )
        bias = f"{down}_bias" if biased else None
        yield product(x=f"{at}.pair_gated", weight=down, bias=bias, out=f"{at}.pair_results")

    def mlp_beside_experts(self, block: Experts, mlp: Mlp, then: Next) -> Iterator[Op]:
        own, result, rows = self._own, self._result, self._rows
        yield self.gate_up(mlp)
        yield self.down(mlp)(out=result)
        yield self._norm(result, result, f"{own}.beside_gain")
        yield self._norm(self._residual, self._normed, f"{own}.router_gain", f"{own}.router")
        yield linear(rows, f"{own}.router", False)(x=self._normed, out=f"{self.at}.scores")
        yield from self.experts(block, f"{own}.experts_gain")
        pairs = self.add(f"{self.at}.pair_results", "experts", Next(), f"{self.at}.shares")
        yield replace(pairs, out=result)
        yield self.add(result, "mlp", then)

    def own_input(self, then: Next) -> Iterator[Op]:
        """It is made again from the row's token in each layer, which costs less than to keep it."""
        own, rows, model, eps = self._own, self._rows, self._model, self._layer.eps
        given, product, gated = (f"{self._role}.own_{n}" for n in ("input", "product", "gated"))
        embed = partial(Embed, rows=rows.name, count=rows.size)
        first = partial(embed, table=f"{self._role}.embed", scale=model.embed_scale)
        yield first(out=self._normed, reader=f"{own}.own_in")
        project = partial(linear(rows, f"{own}.own_in", False), scale=model.hidden**-0.5)
        yield project(x=self._normed, out=product)
        yield embed(table=f"{own}.own_embed", out=given, scale=self._layer.own_input**0.5)
        joined = partial(Add, rows=rows.name, count=rows.size, eps=eps)
        yield joined(x=product, out=given, norm=f"{own}.own_gain")
        yield self._norm(self._residual, self._normed, None, f"{own}.own_gate")
        yield linear(rows, f"{own}.own_gate", False)(x=self._normed, out=product)
        gate = partial(Gate, rows=rows.name, count=rows.size, gelu=True)
        yield gate(x=given, gate=product, out=gated, reader=f"{own}.own_out")
        result = partial(linear(rows, f"{own}.own_out", False), x=gated, scale=0.5**0.5)
        yield from self.onto_residual(result, "own", then)
