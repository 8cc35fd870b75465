"""The policies: `off`, `fixed:K` and `adaptive`."""

from typing import NamedTuple, Protocol

from engine.control.acceptance import Acceptance
from graphs.errors import UserError
from graphs.profiler import Timing
from graphs.spec import Chunk, Spec

MARGIN = 0.05  # another K must promise this much more goodput
DWELL = 8  # rounds between changes
LOAD_DECAY = 0.95  # a round; the last twenty or so count
PROBE_SHARE = 0.02  # of the time at K=0, at most, goes to finding out whether drafts got better
PROBE_ROUNDS = 4


class Load(NamedTuple):
    """What the next round would serve."""

    requests: int
    speculating: int  # those that allow drafts
    backlog: int  # tokens that the draft must prefill before it can serve them all
    horizon: int  # tokens that they may still emit, together


class Policy(Protocol):
    def choose(self, load: Load) -> int: ...

    def observe(self, depth: int, accepted: int) -> None: ...


class Fixed:
    def __init__(self, k: int) -> None:
        self.k = k

    def choose(self, load: Load) -> int:
        return self.k

    def observe(self, depth: int, accepted: int) -> None:
        pass


class Adaptive:
    """Picks the K with the most expected tokens over profiled time, and is slow to change it."""

    def __init__(self, spec: Spec, timings: dict[str, Timing]) -> None:
        self._ks = spec.ks
        self._round_ms = {
            requests: {k: timings[spec.bucket_for(requests, k).name].median_ms for k in spec.ks}
            for requests in range(1, spec.slots + 1)
        }
        widest = Chunk("draft", spec.chunk_sizes[-1])
        self._backfill_ms = timings[widest.name].median_ms / widest.size  # a token
        self._acceptance = Acceptance()
        # Decaying sums over past rounds: who took part, and what each K would have cost.
        self._requests = self._speculating = 0.0
        self._recent_ms = dict.fromkeys(spec.ks, 0.0)
        self._k = 0
        self._held = DWELL
        self._probe_credit_ms = 0.0
        self._probes_left = 0

    def observe(self, depth: int, accepted: int) -> None:
        self._acceptance.observe(depth, accepted)
        self._probes_left = max(0, self._probes_left - 1)

    def choose(self, load: Load) -> int:
        self._remember(load)
        self._held += 1
        if self._held > DWELL:
            rates = self._goodputs(load, self._acceptance.expected_tokens(self._ks[-1]))
            best = max(self._ks, key=rates.__getitem__)
            # Speculation that loses to plain decoding gets no benefit of the doubt.
            if rates[best] > (1 + MARGIN) * rates[self._k] or rates[self._k] < rates[0]:
                self._k, self._held = best, 0
        return self._k or self._probe(load)

    def _remember(self, load: Load) -> None:
        """K is chosen for the recent mix of batches, so one that comes and goes cannot flip it."""
        self._requests = LOAD_DECAY * self._requests + load.requests
        self._speculating = LOAD_DECAY * self._speculating + load.speculating
        for k, round_ms in self._round_ms[load.requests].items():
            self._recent_ms[k] = LOAD_DECAY * self._recent_ms[k] + round_ms

    def _goodputs(self, load: Load, expected: list[float]) -> dict[int, float]:
        """Tokens a millisecond at each K. The draft's catch-up is spread over what is to come."""
        rates = {}
        for k, recent_ms in self._recent_ms.items():
            tokens = self._requests + self._speculating * (expected[k] - 1)
            catch_up_ms = load.backlog * self._backfill_ms if k else 0
            rates[k] = 1 / (recent_ms / tokens + catch_up_ms / load.horizon)
        return rates

    def _probe(self, load: Load) -> int:
        """At K=0 nothing is learnt, so a few shallow rounds are run whenever they are paid for."""
        round_ms, k = self._round_ms[load.requests], self._ks[1]
        if not self._probes_left:
            self._probe_credit_ms += PROBE_SHARE * round_ms[0]
            cost_ms = load.backlog * self._backfill_ms + PROBE_ROUNDS * (round_ms[k] - round_ms[0])
            if self._probe_credit_ms < cost_ms or self._held <= DWELL or not self._could_pay(load):
                return 0
            self._probe_credit_ms, self._probes_left = 0.0, PROBE_ROUNDS
        return k

    def _could_pay(self, load: Load) -> bool:
        """Whether even a draft that is always right would be worth switching to."""
        rates = self._goodputs(load, [k + 1.0 for k in range(self._ks[-1] + 1)])
        return max(rates.values()) > (1 + MARGIN) * rates[0]


def fixed_k(name: str, spec: Spec) -> int | None:
    """The K that a policy's name fixes for this bundle, or None if it is to adapt."""
    speculates = spec.draft is not None and len(spec.ks) > 1
    if name == "adaptive":
        return None if speculates else 0
    kind, _, number = name.partition(":")
    if name != "off" and not (kind == "fixed" and number.isascii() and number.isdigit()):
        raise UserError(f"there is no policy {name!r}; we have adaptive, off and fixed:K")
    k = int(number or 0)
    if k and spec.draft is None:
        raise UserError(f"the policy {name} needs a draft model; build with --draft")
    if k not in spec.ks:
        built = ", ".join(map(str, spec.ks))
        raise UserError(f"this bundle has no K={k}; it has {built}. Build with --k to add one.")
    return k


def make_policy(name: str, spec: Spec, timings: dict[str, Timing]) -> Policy:
    k = fixed_k(name, spec)
    return Adaptive(spec, timings) if k is None else Fixed(k)
