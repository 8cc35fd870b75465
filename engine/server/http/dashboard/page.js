// Asks the server each second, and decides what may still be shown as true.

const POLL_MS = 1000;
const PATIENCE_MS = 2500; // after which a server that has not answered is reported
const GIVE_UP_MS = 20000; // a slow link may need this long for the whole history
const DATA = location.pathname.replace(/\/*$/, "/data");
const KEY = `draftgraph key ${DATA}`;

const drawCharts = mountCharts(byId("charts"));
let latest = null, heardAt = 0; // the last overview, and our own clock when it came
let seen = null; // the last one whose figures were live
let points = [];
let trouble = null; // our own verdict, for as long as the server gives none

const silence = (tone, title, detail) => ({ tone, title, detail, live: false });

function show() {
  const health = trouble ?? latest.health;
  const period = (seconds) =>
    !health.live ? `as of ${clock(seen.time)}` : seconds < 60 ? `last ${Math.ceil(seconds)} s` : "last minute";
  document.title = `${health.title} · draftgraph`;
  byId("login").hidden = true;
  byId("main").hidden = false;
  byId("main").classList.toggle("stale", !health.live);
  byId("forget").hidden = !sessionStorage.getItem(KEY);
  for (const id of ["speed", "speculation", "charts", "records"]) byId(id).hidden = !seen;
  showHealth(health, seen, seen && period(60));
  if (!seen) return;
  const drafted = period(seen.drafting ? seen.drafting_seconds : 60);
  put(byId("serving"), `${latest.model} · policy ${latest.policy}`);
  showSpeed(seen, period(60));
  showSpeculation(seen, seen.drafting || !health.live ? drafted : "now");
  showDecision(seen);
  showRecords(latest);
  const now = latest.time + Math.max(0, Date.now() - heardAt) / 1000;
  drawCharts(timeline(points, now, health.live), seen.drafting, drafted);
}

function report(verdict) {
  trouble = verdict;
  show();
}

function take(overview) {
  const recent = ({ time }) => overview.time - HISTORY_SECONDS <= time && time <= overview.time;
  points = [...points, ...overview.history].filter(recent);
  [latest, heardAt, trouble] = [overview, Date.now(), null];
  if (overview.health.live || !seen) seen = overview;
  show();
}

function askForKey() {
  put(byId("wrong"), sessionStorage.getItem(KEY) ? "That is not this server's key." : "");
  sessionStorage.removeItem(KEY);
  document.title = "Key needed · draftgraph";
  put(byId("serving"));
  byId("main").hidden = byId("forget").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

// Returns whether to go on, which is of no use without the key.
async function look() {
  const key = sessionStorage.getItem(KEY), headers = { "X-History-Since": points.at(-1)?.time ?? 0 };
  if (key) headers.Authorization = `Bearer ${key}`;
  const since = latest ? ` It last answered at ${clock(latest.time)}.` : "";
  const hung = silence("bad", "Not answering", `The server is hung, or the network is down.${since}`);
  const late = setTimeout(report, PATIENCE_MS, hung);
  let response, body;
  try {
    response = await fetch(DATA, { headers, signal: AbortSignal.timeout(GIVE_UP_MS) });
    body = await response.json().catch((error) => (response.ok ? Promise.reject(error) : null));
  } catch (error) {
    const gone = silence("bad", "Unreachable", `The server has stopped, or the network is down.${since}`);
    report(error.name === "TimeoutError" ? hung : gone);
    return true;
  } finally {
    clearTimeout(late);
  }
  if (response.status === 401) askForKey();
  else if (response.ok) take(body);
  else report(silence("bad", "Unavailable", `HTTP ${response.status}: ${body?.error?.message ?? response.statusText}`));
  return response.status !== 401;
}

// A fault of this page must not leave the last verdict standing either.
async function poll() {
  const broken = (error) => {
    showVerdict("health", "", silence("bad", "Unknown", `This page cannot read the server; reload it. ${error}`), {});
    byId("main").classList.add("stale");
    byId("main").hidden = false;
    document.title = "Unknown · draftgraph";
    return true;
  };
  while (await look().catch(broken)) await new Promise((wake) => setTimeout(wake, POLL_MS));
}

byId("login").onsubmit = (submission) => {
  submission.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // A key is plain ASCII, and a browser refuses to send most else.
  if (!/^[ -~]+$/.test(key)) return put(byId("wrong"), "That is not this server's key.");
  sessionStorage.setItem(KEY, key);
  byId("login").hidden = true;
  poll();
};
byId("forget").onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload();
};
// A hidden tab or a sleeping phone runs no timers, and would wake to show an old verdict.
document.onvisibilitychange = () => {
  if (document.hidden || byId("main").hidden || trouble || Date.now() - heardAt < PATIENCE_MS) return;
  report(silence("neutral", "Checking", "This page has been asleep."));
};
window.onresize = () => byId("main").hidden || show();
poll();
