// Fills the three answers, and the records below the charts, from the server's overview.

const RING = "M12 2a10 10 0 1 0 0 20a10 10 0 1 0 0-20";
const SIGNS = {
  good: `${RING}M7.5 12.5l3 3l6-6.5`,
  neutral: `${RING}M8 12h8`,
  warn: "M12 3L1.5 21h21zM12 10v4.5M12 17.8v.1",
  bad: "M8 2h8l6 6v8l-6 6H8l-6-6V8zM8.5 8.5l7 7M15.5 8.5l-7 7",
};

function showAnswer(id, period, answer, detail, figures) {
  const part = (selector) => byId(id).querySelector(selector);
  const pairs = Object.entries(figures).map(([name, value]) =>
    html("div", {}, html("dt", {}, name), html("dd", {}, ...[value].flat())));
  put(part("h2 small"), period);
  put(part(".answer"), ...answer);
  put(part(".detail"), ...prose(detail));
  put(part(".figures"), ...(pairs.length ? [html("dl", {}, ...pairs)] : []));
}

function showVerdict(id, period, { tone, title, detail }, figures) {
  for (const one of Object.keys(SIGNS)) byId(id).classList.toggle(one, one === tone);
  const sign = svg("svg", { viewBox: "0 0 24 24", "aria-hidden": true }, svg("path", { d: SIGNS[tone] }));
  showAnswer(id, period, [sign, title], detail, figures);
}

function showHealth(health, seen, period) {
  if (!seen) return showVerdict("health", "", health, {});
  const errors = (fault) => figure(sum(seen.errors.map((e) => (e.fault === fault ? e.last_minute : 0))));
  const now = health.live ? { running: figure(seen.running), waiting: figure(seen.waiting) } : {};
  showVerdict("health", `requests, ${period}`, health,
    { ...now, answered: figure(seen.minute.answered), refused: errors(false), failed: errors(true) });
}

function showSpeed({ throughput, minute }, period) {
  const spread = (times) =>
    times ? [html("span", {}, duration(times.median)), " ", html("small", {}, `p95 ${duration(times.p95)}`)] : "–";
  const busy = Math.max(1, Math.round(throughput?.busy_seconds));
  showAnswer("speed", period,
    throughput ? [figure(throughput.tokens_per_s), html("small", {}, " tokens/s")] : ["Idle"],
    !throughput ? "No request has run."
      : `All requests together${busy < 58 ? `, over ${busy} s of work` : ""}.`,
    { "time to first token, median": spread(minute.ttft_ms), "time a token, median": spread(minute.tpot_ms) });
}

function showSpeculation({ speculation, drafting }, period) {
  showVerdict("speculation", period, speculation, !drafting ? {} : {
    "drafts accepted": percent(sum(drafting.accepted_by_depth) / sum(drafting.reached_by_depth)),
    "drafts a round": drafting.mean_k.toFixed(1),
    "rounds with drafts": percent(drafting.drafted_share),
  });
}

function showDecision({ decision, drafting, policy }) {
  if (!decision) {
    const why = drafting ? `The policy ${policy} sets K, and weighs nothing.` : "None: nothing is being drafted.";
    return put(byId("decision"), html("p", { class: "empty" }, why));
  }
  const action = ({ k, proposer }) => (k ? `K=${k} by ${proposer}` : "K=0");
  const noted = (value, note) => [value, html("small", {}, note)];
  put(byId("decision"),
    html("p", {}, html("b", {}, action(decision)), ` in round ${decision.round}: ${decision.reason}`),
    table(["choice", "tokens", "ms", "tokens/s"], decision.candidates.map((one) => [
      noted(action(one), one.refused ? `refused: ${one.refused}` : ""),
      noted(figure(one.tokens), `≥\u00a0${figure(one.tokens_low)}`),
      noted(figure(one.ms), `≤\u00a0${figure(one.ms_high)}`),
      noted(figure((1000 * one.tokens) / one.ms), `≥\u00a0${figure((1000 * one.tokens_low) / one.ms_high)}`),
    ])));
}

function showRecords({ time: now, events, errors, facts }) {
  const day = (time) => new Date(1000 * time).toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  put(byId("events"), ...events.map(({ time, what, why, where }) => html("li", {},
    html("time", {}, clock(time), html("small", {}, day(time) === day(now) ? "" : day(time))),
    html("div", {}, html("b", {}, what), html("div", {}, ...prose(why)), html("small", {}, where)))));
  put(byId("errors"), errors.length
    ? table(["code", "last minute", "since the start"],
        errors.map((one) => [one.code, figure(one.last_minute), figure(one.total)]))
    : html("p", { class: "empty" }, "None since the start."));
  put(byId("facts"), table(null, Object.entries(facts)));
}

