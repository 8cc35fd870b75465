"""The ops that every back end implements. A program is a flat list of them.

A `str` field names a buffer or a weight. An op uses the leading rows of a buffer, and skips rows
and lanes whose slot is -1.
"""

from typing import Any

import msgspec

from plugins.records import Epilogue


class _Op(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=str.lower):
    pass


class Begin(_Op, frozen=True, kw_only=True):
    """Packs the plan's lanes into rows, in order. No other op knows where a lane lies.

    It marks the rows of prompts to be committed, and leaves the others to `Verify`. If there are
    `draft_rows`, it lays out the drafter's first step too: up to two rows a lane, of which the last
    samples. In a `tree`, a lane that the drafter serves ends in a leaf for each of its drafts.
    """

    batch: int
    count: int  # of rows
    rows: str
    moves: str
    pieces: str | None = None
    prompt: str | None = None
    samples: int = 0  # of `sampled`
    sampled: str | None = None  # copies of the rows that sample, if not all do
    steps: int = 0
    tree: bool = False
    draft_rows: str | None = None
    draft_sampled: str | None = None  # one row a lane
    draft_moves: str | None = None  # steps + 1 a lane
    plan: str = "plan"
    requests: str = "requests"
    lanes: str = "lanes"


class Anchor(_Op, frozen=True, kw_only=True):
    """Lays out a head's first step, for each lane that drafts.

    `sampled` gets the frontier's token, `behind` its position. Its `row` is the lane's slot, or
    with a `block` that block's row `first`. A block has `width` rows a lane: the frontier, and then
    the token `mask` as far as the lane's depth needs. Each one's `parent` is the last one's entry.
    """

    batch: int
    behind: int = 0
    block: str | None = None
    width: int = 0
    first: int = 0
    mask: int = 0
    sampled: str = "draft.sampled"
    lanes: str = "lanes"
    rows: str = "target.rows"


class Halt(_Op, frozen=True, kw_only=True):
    """After a step of the drafter: a lane whose drafts' surprisal is over the budget has no more.

    It keeps the draft that took it over, since dropping one for its own probability would bias the
    ratio test. Its leaves move up, and its later rows become padding. A budget of 0 is none.
    """

    batch: int
    step: int
    sampled: str | None  # as `Begin` has it
    budget: str = "draft.budget"
    surprisal: str = "draft.surprisal"
    scores: str = "draft.scores"
    draft_sampled: str = "draft.sampled"
    lanes: str = "lanes"
    rows: str = "target.rows"


class Leaves(_Op, frozen=True, kw_only=True):
    """After the drafter's steps: each leaf gets the best token but the one that its sibling has.

    A sampled request's scores gain the noise with which the target would draw there.
    """

    batch: int
    steps: int
    scores: str = "draft.scores"
    lanes: str = "lanes"
    requests: str = "requests"
    rows: str = "target.rows"


class Follow(_Op, frozen=True, kw_only=True):
    """After `Verify`: `kept` gets the rows that are committed, each with the token that follows it.

    `ends` gets each slot's last such row. A lane that emitted has its draft's length set to its
    target's, which says that the head has a state to draft from.
    """

    batch: int
    count: int
    slots: int
    prompt: str | None
    kept: str = "draft.kept"
    ends: str = "draft.ends"
    rows: str = "target.rows"
    moves: str = "target.moves"
    lanes: str = "lanes"
    requests: str = "requests"
    results: str = "results"


class Embed(_Op, frozen=True, kw_only=True):
    """out[r] = scale * table[token of row r]"""

    rows: str
    count: int
    table: str
    out: str
    scale: float = 1.0
    next_norm: str | None = None  # see `Linear`, for both
    reader: str | None = None


class Gather(_Op, frozen=True, kw_only=True):
    """out[r] = x[the row that row r is a copy of]"""

    rows: str
    count: int
    x: str
    out: str


class Norm(_Op, frozen=True, kw_only=True):
    """out[r, from `column`] = x[r], after an RMS norm if there is a `norm` weight."""

    rows: str
    count: int
    x: str
    out: str
    column: int = 0
    norm: str | None = None
    eps: float = 0.0
    reader: str | None = None  # see `Linear`


class Linear(_Op, frozen=True, kw_only=True):
    """out = epilogue(scale * (x @ weight.T + bias)), after an RMS norm of x if it has a `norm`."""

    rows: str
    count: int
    x: str
    weight: str
    out: str
    epilogue: Epilogue = Epilogue.STORE
    limit: float = 0.0  # the epilogue's
    scale: float = 1.0
    bias: str | None = None
    norm: str | None = None
    eps: float = 0.0
    # The norm weight that is applied to `out` next. A back end may begin that norm here.
    next_norm: str | None = None
    # The matrix that multiplies `out` next. A back end may keep its input in a narrower type.
    reader: str | None = None


class Route(_Op, frozen=True, kw_only=True):
    """Gives each row its *pairs*: the `active` experts that score best, ties to the lowest id.

    Their shares are the softmax of their own scores, or of all. The `shared` experts come after
    the others, and every row has them, each with the sigmoid of its last score.
    """

    rows: str
    count: int
    scores: str
    routes: str  # by pair, its expert. Padding gets -1
    shares: str
    experts: int
    active: int
    shared: int = 0
    renormalise: bool = True
    factors: str | None = None  # by expert, for its share


class Experts(_Op, frozen=True, kw_only=True):
    """out[pair] = epilogue(x @ its expert's weight.T + bias). Each expert is read once.

    A gated one reads `x` by row, and any other by pair.
    """

    count: int  # of rows
    routes: str
    experts: int  # that `weight` stacks
    x: str
    weight: str
    out: str
    epilogue: Epilogue = Epilogue.STORE
    limit: float = 0.0
    bias: str | None = None
    reader: str | None = None  # see `Linear`


class Add(_Op, frozen=True, kw_only=True):
    """out[r] = (out[r] + scale * norm(x[r])) * factor, where the norm and the factor may be absent.

    With `shares`, x[r] is the weighted sum of the row's pairs, added in their order.
    """

    rows: str
    count: int
    x: str
    out: str
    shares: str | None = None
    norm: str | None = None
    eps: float = 0.0
    scale: float = 1.0
    factor: str | None = None  # a weight of one number
    next_norm: str | None = None  # see `Linear`, for both
    reader: str | None = None


class Gate(_Op, frozen=True, kw_only=True):
    """out[r] = x[r] * sigmoid(the last columns of gate[r]), or their gelu."""

    rows: str
    count: int
    x: str
    gate: str
    out: str
    reader: str  # see `Linear`
    gelu: bool = False


class Convolve(_Op, frozen=True, kw_only=True):
    """Writes a row's entries for `Recur`. `x` has q, k and v, then z, b and a.

    `inputs` gets q, k and v as they are. `steps` gets them after a causal convolution, SiLU and for
    q and k a norm, and then each head's beta and decay. Inputs before a lane's first are in `tail`,
    each at its position modulo the length of that.
    """

    rows: str
    count: int
    x: str
    kernel: str
    log_rate: str
    step_bias: str
    layer: int  # within its state group
    key_dim: int
    key_heads: int
    tail: str
    inputs: str
    steps: str


class Recur(_Op, frozen=True, kw_only=True):
    """The gated delta rule: from a copy of the slot's state, a step for each ancestor and the row.

    A lane at position 0 starts from zeros. Each head's result is normed, and gated by silu(z).
    """

    rows: str
    count: int
    x: str
    steps: str
    state: str
    layer: int
    norm: str
    eps: float
    out: str
    reader: str  # see `Linear`


class Advance(_Op, frozen=True, kw_only=True):
    """The commit of a state group: each slot's state and tail take its marked entries, in order."""

    count: int  # of entries
    slots: int
    moves: str
    inputs: str
    steps: str
    state: str
    tail: str


class Rope(_Op, frozen=True, kw_only=True):
    """Splits qkv, norms heads if it has weights for that, rotates, and writes the row's entry."""

    rows: str
    count: int
    qkv: str
    table: str
    query_norm: str | None
    key_norm: str | None
    eps: float
    layer: int  # within its cache group
    query: str | None  # None if `qkv` has only keys and values
    branch: str | None  # None if it has only queries
    value_norm: bool = False  # with no weight


class Attention(_Op, frozen=True, kw_only=True):
    """Each row attends to its request's pages, then to its ancestors' entries and its own.

    They are the entries just before its own, or for a leaf those up to its `parent`.
    """

    rows: str
    count: int
    batch: int  # the most chains that share the rows. A leaf is one by itself
    query: str
    pool: str
    branch: str
    layer: int
    out: str
    reader: str | None  # see `Linear`
    sinks: str | None = None  # by head, one more score, which has no value
    block: bool = False  # whether it attends to later entries too, up to its `parent`
    window: int | None = None  # how many positions it sees, up to and with its own
    anchored: bool = False  # whether that counts from its lane's first entry instead
    first_split: bool = False  # whether it sees that too, outside its window
    sliding: bool = False  # whether its pages are those in the second half of the table
    page_table: str = "page_table"


class Sample(_Op, frozen=True, kw_only=True):
    """Scores, filters and draws a token for each of `count` rows of logits.

    Without a `step`, the logits are the target's, for the `sampled` rows. Each draws what it would
    emit as the frontier: under `rejection`, one that judges a draft draws from max(p - q, 0).

    With a `step`, they are the drafter's, one row a lane. Its scores and draws are numbered like
    the target's samples that will judge them. The token goes into the target's next row, and
    `sampled` becomes the rows of the next step, each with the next `row`.
    """

    count: int
    step: int | None
    sampled: str
    logits: str
    scores: str
    draws: str
    draft_scores: str | None = None
    draft_draws: str | None = None
    columns: str | None = None  # each token's among the logits, or -1, if not all have one
    lanes: str = "lanes"
    requests: str = "requests"
    rows: str = "target.rows"
    counts: str = "counts"
    bias: str = "bias"
    masks: str = "masks"


class Verify(_Op, frozen=True, kw_only=True):
    """Accepts drafts, applies stopping, advances requests, and marks what is to be committed.

    If the token that replaces a refused draft is that draft's leaf, the leaf's draw is emitted too.
    Every live lane gets a result, with what the host needs to audit it.
    """

    batch: int
    draft_scores: str | None = None
    draft_draws: str | None = None
    draft_moves: str | None = None
    scores: str = "target.scores"
    draws: str = "target.draws"
    moves: str = "target.moves"
    rows: str = "target.rows"
    lanes: str = "lanes"
    requests: str = "requests"
    counts: str = "counts"
    page_table: str = "page_table"
    results: str = "results"


class Report(_Op, frozen=True, kw_only=True):
    """Writes the logprobs of each sample that was emitted or scored, if its request asked."""

    count: int
    sampled: str
    prompt: str | None = None
    logits: str = "target.logits"
    draws: str = "target.draws"
    lanes: str = "lanes"
    requests: str = "requests"
    results: str = "results"
    logprobs: str = "logprobs"


class Commit(_Op, frozen=True, kw_only=True):
    """Copies the marked entries of a branch into pages, in all layers. Nothing else writes them."""

    count: int  # of entries
    moves: str
    branch: str
    pool: str
    sliding: bool = False  # see `Attention`
    page_table: str = "page_table"


Op = (
    Begin
    | Anchor
    | Halt
    | Leaves
    | Embed
    | Gather
    | Norm
    | Linear
    | Route
    | Experts
    | Add
    | Gate
    | Convolve
    | Recur
    | Advance
    | Rope
    | Attention
    | Sample
    | Verify
    | Report
    | Follow
    | Commit
)
Program = list[Op]


def operands(op: Op) -> dict[str, Any]:
    """Its fields, for a back end that keeps every activation in fp32 and so needs no `reader`."""
    return {name: value for name, value in msgspec.structs.asdict(op).items() if name != "reader"}


def op_name(op: Op) -> str:
    """The name of the op's kernel, and of its file, on every device."""
    return type(op).__name__.lower()
