// Polls page.json. Users' names reach the page only as text nodes.
"use strict";

const KEPT = 120;
const MOST_WORKERS = 200;
const samples = [];
const byId = (id) => document.getElementById(id);
const sum = (values) => values.reduce((all, value) => all + value, 0);
const count = (value) => value.toLocaleString("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const duration = (micros) =>
  micros < 1e3 ? `${compact(micros)} µs` : micros < 1e6 ? `${compact(micros / 1e3)} ms` : `${count(Math.round(micros / 1e6))} s`;

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// A cell is a value, or { bad: value }.
function fill(id, titles, rows) {
  const cell = (value) =>
    Object.assign(element("td", value?.bad ?? value ?? ""), { className: value?.bad ? "bad" : "" });
  const lines = (rows.length ? rows : [["none"]]).map((row) => element("tr", ...row.map(cell)));
  byId(id).replaceChildren(element("tr", ...titles.map((title) => element("th", title))), ...lines);
}

function quantile(buckets, bounds, share) {
  let left = share * sum(buckets);
  if (!left) return null;
  for (const [at, number] of buckets.entries()) {
    const [low, high] = [bounds[at - 1] ?? 0, bounds[at] ?? bounds[at - 1]];
    if (left <= number) return low + ((high - low) * left) / number;
    left -= number;
  }
}

// What happened between two answers, on the servers that gave both.
function sample(old, now) {
  const seconds = (now.micros - old.micros) / 1e6;
  const growth = (work, read) =>
    sum(
      Object.entries(now.counters)
        .filter(([address]) => old.counters[address])
        .map(([address, it]) => Math.max(0, read(it.works[work]) - read(old.counters[address].works[work]))),
    );
  const buckets = [...now.bounds, 0].map((_, at) =>
    sum(["pull", "push"].map((work) => growth(work, (it) => it.buckets[at]))),
  );
  return {
    pulled: growth("pull", (it) => it.ids) / seconds,
    pushed: growth("push", (it) => it.ids) / seconds,
    median: quantile(buckets, now.bounds, 0.5),
    p99: quantile(buckets, now.bounds, 0.99),
    resident: sum(Object.values(now.counters).map((it) => it.resident)),
    tables: sum(now.status.tables.map((it) => it.bytes)),
  };
}

function plot(figure, names, format, points = samples, span = `the last ${points.length} s`) {
  const canvas = figure.querySelector("canvas");
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const values = points.flatMap((it) => names.map((name) => it[name] ?? 0));
  const bottom = Math.min(0, ...values);
  const range = Math.max(0, ...values) - bottom || 1;
  const x = (at) => 62 + ((width - 63) * at) / Math.max(points.length - 1, 1);
  const y = (value) => height - 20 - ((height - 52) * (value - bottom)) / range;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  for (const level of [0, 0.5, 1].map((share) => bottom + share * range)) {
    pen.fillStyle = colour("--line");
    pen.fillRect(x(0), y(level), width, 1);
    pen.fillStyle = colour("--faint");
    pen.fillText(level ? format(level) : "0", 0, y(level) + 4);
  }
  pen.fillText(span, x(0), height - 3);
  names.forEach((name, number) => {
    const last = points.at(-1)?.[name];
    pen.fillStyle = pen.strokeStyle = colour(`--series-${number}`);
    pen.font = "13px system-ui, sans-serif";
    pen.fillText(`${name} ${last == null ? "–" : format(last)}`, (number * width) / 2, 17);
    pen.lineWidth = 2;
    pen.setLineDash(number ? [5, 3] : []);
    pen.beginPath();
    points.forEach((it, at) => {
      if (it[name] != null) pen[points[at - 1]?.[name] == null ? "moveTo" : "lineTo"](x(at), y(it[name]));
    });
    pen.stroke();
  });
}

// In a sync job the others wait for a straggler, and in any other they leave it behind.
function workersOf(job) {
  const running = job.workers.filter((it) => it.state === "running");
  const [longest, furthest] = ["waited_seconds", "steps"].map((key) => Math.max(0, ...running.map((it) => it[key])));
  return job.workers.map((it, rank) => {
    const straggles =
      job.mode === "sync"
        ? longest > 1 && it.waited_seconds < longest / 2
        : furthest > 10 && it.steps < furthest / 2;
    const note = it.why ?? (it.state === "running" && straggles ? "straggler" : null);
    const waited = `${it.waited_seconds.toFixed(1)} s`;
    return [job.name, job.mode, rank, it.state, count(it.steps), waited, note && { bad: note }];
  });
}

function privacyOf({ threshold, epsilon, delta, max_epsilon }) {
  const spent = `epsilon ${epsilon > 1e308 ? "∞" : epsilon?.toFixed(3)}${max_epsilon ? ` of ${max_epsilon}` : ""} at delta ${delta}`;
  return [threshold && `secure aggregation of at least ${threshold}`, epsilon != null && spent].filter(Boolean);
}

function showFederation(federation) {
  const { name, state, rounds, completed, enrolled, training, history, evaluations } = federation;
  const metrics = Object.keys(evaluations.at(-1)?.metrics ?? {});
  const titles = ["Loss", "Clients in each round", ...metrics.map((it) => `Evaluation: ${it}`)];
  const figures = titles.map((it) => element("figure", element("figcaption", it), element("canvas")));
  const facts = [state, `${completed} of ${rounds} rounds`, `${training} of ${enrolled} clients train`, ...privacyOf(federation)];
  byId("federations").append(
    element("h2", `Federation ${name}`),
    element("p", facts.join(" · ")),
    Object.assign(element("section", ...figures), { className: "plots" }),
  );
  const span = history.length ? `rounds ${history[0].number} to ${completed}` : "no round yet";
  plot(figures[0], ["loss"], compact, history, span);
  plot(figures[1], ["counted", "dropped"], compact, history, span);
  metrics.forEach((metric, at) => {
    const points = evaluations.map((it) => ({ mean: Object.hasOwn(it.metrics, metric) ? it.metrics[metric] : null }));
    plot(figures[2 + at], ["mean"], compact, points, `after rounds ${evaluations[0].round} to ${evaluations.at(-1).round}`);
  });
}

function showState(text, isGood) {
  Object.assign(byId("state"), { textContent: text, className: isGood ? "" : "bad" });
}

function summaryOfFollowers({ follows, servers }) {
  const lags = servers.map((it) => it.lag_seconds).filter((it) => it != null);
  const checkpoint = servers.find((it) => it.checkpoint)?.checkpoint;
  return [`follows ${follows}`, checkpoint && `checkpoint ${checkpoint}`, lags.length && `lag ${duration(1e6 * Math.max(...lags))}`].filter(Boolean);
}

function show({ status, counters, micros, saved }) {
  showState(status.ready ? "ready" : "not ready", status.ready);
  byId("summary").textContent = (status.follows ? summaryOfFollowers(status) : [
    `coordinator ${status.coordinator}`,
    `replicas ${status.replicas}`,
    `missing copies ${status.missing_copies}`,
    `moving slots ${status.moving_slots}`,
    saved ? `checkpoint ${duration(Math.max(micros - saved, 0))} ago` : "no checkpoint yet",
  ]).join(" · ");
  const lost = status.tables.filter((it) => it.lost_slots).map((it) => `${it.name} has lost ${it.lost_slots} slots`);
  const problems = [...status.servers.flatMap((it) => it.error ?? it.problems ?? []), ...lost];
  byId("problems").replaceChildren(...problems.map((text) => element("li", text)));
  fill(
    "servers",
    ["server", "address", "state", "role", "slots", "backups", "missing", "rows", "memory", "connections"],
    status.servers.map((it, number) => [
      number, it.address, it.error ? { bad: "down" } : "up", it.role, it.slots, it.backup_slots,
      it.missing_copies && { bad: it.missing_copies }, count(it.rows),
      `${size(it.bytes)} of ${size(it.max_memory)}`, counters[it.address]?.connections,
    ]),
  );
  fill(
    "disks",
    ["server", "disk", "cold rows", "hits", "waited", "damaged", "mended"],
    status.servers.flatMap(({ disk }, number) => disk ? [[
      number, `${size(disk.bytes)} of ${size(disk.max_bytes)}`, count(disk.cold_rows),
      `${(disk.misses ? 100 * disk.hits / (disk.hits + disk.misses) : 100).toFixed(1)}%`,
      duration(disk.waited_seconds * 1e6), disk.damaged_rows && { bad: count(disk.damaged_rows) }, count(disk.mended_rows),
    ]] : []),
  );
  fill(
    "tables",
    ["table", "shape", "dtype", "optimizer", "rows", "memory", "waiting", "evicted", "expired", "dropped"],
    status.tables.map((it) => [
      it.name, it.dim ? `dim ${it.dim}` : it.shape ? `[${it.shape.join(", ")}]` : `${count(it.edges)} edges`,
      it.edges == null ? it.dtype : "", it.optimizer, it.shape ? "dense" : count(it.rows), size(it.bytes),
      count(it.waiting), count(it.evicted), count(it.expired), it.dropped && { bad: count(it.dropped) },
    ]),
  );
  const workers = status.jobs.flatMap(workersOf).filter((row, at) => at < MOST_WORKERS || row.at(-1));
  fill("workers", ["job", "mode", "rank", "state", "steps", "waited", "note"], workers);
  plot(byId("throughput"), ["pulled", "pushed"], compact);
  plot(byId("latency"), ["median", "p99"], duration);
  plot(byId("memory"), ["resident", "tables"], size);
  byId("federations").replaceChildren();
  status.federations.forEach(showFederation);
}

async function poll(old) {
  let now = null;
  try {
    // A URL with a password in it cannot be fetched, and the browser remembers the password.
    const url = new URL("page.json", location.origin + location.pathname);
    now = await (await fetch(url, { signal: AbortSignal.timeout(10000) })).json();
  } catch {
    showState("no answer", false);
  }
  if (old && now && samples.push(sample(old, now)) > KEPT) samples.shift();
  setTimeout(poll, 1000, now);
  if (now) show(now);
}

poll();
