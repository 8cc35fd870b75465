"""A benchmark's report as headlines and tables."""

from collections.abc import Iterator

from tools.bench.report import ArmReport, Figures, Lead, Ratios, Report, Verdict
from tools.tables import Table, number_text, ratio_text, spread_text


def headline(verdict: Verdict) -> str:
    """What won, by how much, and whether that is beyond the noise."""
    alone, name, leads = verdict.concurrency == 1, verdict.fastest, verdict.leads
    load = "One request" if alone else f"{verdict.concurrency} requests at once"
    if verdict.tokens_per_s is None:
        return f"{load}: no answer was long enough to time; raise --max-tokens."
    speed = f"{verdict.tokens_per_s:,.1f} tokens/s of {'decode' if alone else 'goodput'}"
    if not leads:
        return f"{load}: {name} made {speed}, with nothing to compare it with."
    outcome = f"{name} won" if leads[0].beyond_noise else f"no clear winner; {name} led"
    return f"{load}: {outcome} with {speed}, {'; and '.join(map(_lead_text, leads))}."


def _lead_text(lead: Lead) -> str:
    ratio = lead.ratio
    text = f"{ratio.value:.2f} times {lead.over}"
    if ratio.low and (lead.beyond_noise or ratio.low <= 1):
        side = "beyond" if lead.beyond_noise else "within"
        return f"{text} (95%: {ratio.low:.2f} to {ratio.high:.2f}), {side} the noise"
    blocks = "1 block is" if lead.blocks == 1 else f"{lead.blocks} blocks are"
    return f"{text}, but {blocks} too few to tell that from noise (raise --repeats)"


def columns_by_concurrency(report: Report) -> dict[int, list[Figures]]:
    """Our arms come first."""
    levels: dict[int, list[Figures]] = {}
    for arm in (*report.arms, *report.rivals):
        levels.setdefault(arm.concurrency, []).append(arm)
    return levels


def tables(report: Report) -> Iterator[Table]:
    for concurrency, arms in columns_by_concurrency(report).items():
        first, columns = arms[0], [_cells(arm) for arm in arms]
        assert isinstance(first, ArmReport)
        title = (
            f"Concurrency {concurrency}: {first.requests} requests, {report.machine}, "
            f"{first.bandwidth_gb_per_s:.1f} GB/s measured"
        )
        rows = [[key[1], *(column.get(key, "-") for column in columns)] for key in columns[0]]
        yield Table(title, ["", *(arm.policy for arm in arms)], rows)


def _cells(arm: Figures) -> dict[tuple[str, str], str]:
    """By section and label."""
    categories = arm.decode_tokens_per_s_by_category
    decode = {"decode, tokens/s": number_text(arm.decode_tokens_per_s)}
    goodput = {"goodput, tokens/s": number_text(arm.goodput_tokens_per_s)}
    rest = {
        "TTFT ms, p50 / 95 / 99": spread_text(arm.ttft_ms),
        "ms a token": spread_text(arm.time_per_token_ms),
        "gap ms": spread_text(arm.gap_ms),
        "tokens": str(arm.tokens),
    }
    if isinstance(arm, ArmReport):
        own = Ratios(arm.decode_ratio, arm.goodput_ratio)
        over = {arm.baseline: Ratios(None, None) if arm.policy == arm.baseline else own}
        for name, ratios in (over | arm.against).items():
            decode[f"  over {name} (95%)"] = ratio_text(ratios.decode)
            goodput[f"  over {name} (95%)"] = ratio_text(ratios.goodput)
        rest |= _inside(arm)
    if len(categories) > 1:
        decode |= {f"  on {name}": number_text(speed) for name, speed in categories.items()}
    sections = {"decode": decode, "goodput": goodput, "rest": rest}
    return {(name, label): cell for name, part in sections.items() for label, cell in part.items()}


def _inside(arm: ArmReport) -> dict[str, str]:
    reached = [rate for rate in arm.acceptance_by_depth if rate is not None]
    return {
        "acceptance by depth": " ".join(f"{rate:.2f}" for rate in reached) or "-",
        "rounds by K": " ".join(f"{k}:{rounds}" for k, rounds in arm.rounds_by_k.items()),
        "GB/s": f"{number_text(arm.gb_per_s)} ({number_text(arm.bandwidth_share, '.0%')})",
        "same tokens": "yes" if arm.same_tokens else "NO",
    }
