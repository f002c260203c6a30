// Polls the daemon, and shows its state, its plots and its queue.

import { NO_ANSWER, Refusal, call, element, write } from "./common.js";

const POLL_MS = 500;
const POINTS = 120;
const POLLS_PER_METRICS = 4;
const HEADROOM = 1.15; // above the highest reading, or the cap

const figures = [...document.querySelectorAll("figure")];
const readings = [];
let polls = 0;
let tokensServed = null;

// A missing reading breaks the line, and one that stands alone is a dot.
function paths(values, top) {
  const shapes = { line: "", area: "", dots: "" };
  values.forEach((value, index) => {
    if (value === null) return;
    const x = (240 * (POINTS - values.length + index)) / (POINTS - 1);
    const point = `${x},${100 - (100 * value) / top}`;
    const first = (values[index - 1] ?? null) === null;
    const last = (values[index + 1] ?? null) === null;
    shapes.line += first ? `M${point}h0` : `L${point}`;
    shapes.area += `${first ? `M${x},100` : ""}L${point}${last ? "V100Z" : ""}`;
    if (first && last) shapes.dots += `M${point}h0`;
  });
  return shapes;
}

function whyEmpty(figure, latest) {
  if (!latest.ready) return "No readings";
  if ("sensor" in figure.dataset) return "No sensor";
  return latest.busy ? "No tokens yet" : "Idle";
}

function draw(figure) {
  const { key, digits } = figure.dataset;
  const latest = readings.at(-1);
  const values = readings.map((reading) => reading[key] ?? null);
  const cap = latest[figure.dataset.cap] ?? null;
  const top = Number(figure.dataset.top) || HEADROOM * Math.max(cap, ...values) || 1;
  const shapes = { ...paths(values, top), cap: cap ? `M0,${100 - (100 * cap) / top}H240` : "" };
  for (const [name, shape] of Object.entries(shapes)) figure.querySelector(`.${name}`).setAttribute("d", shape);

  const shown = values.findLast((value) => value !== null);
  const output = figure.querySelector("output");
  write(output, shown?.toFixed(digits) ?? "–");
  output.classList.toggle("past", values.at(-1) === null);
  const range = cap ? `Cap ${cap} W` : `0 to ${top.toFixed(digits)}`;
  const caption = shown === undefined ? whyEmpty(figure, latest) : `${range}, last minute`;
  write(figure.querySelector("small"), caption);
  figure.classList.toggle("no-sensor", caption === "No sensor");
}

// An answer can begin and end between two polls. Its own figures then stand for it.
export function markAnswer(answer, withinPolls = 2) {
  if (!readings.length || readings.slice(-withinPolls).some((reading) => reading.tokens_per_s)) return;
  Object.assign(readings.at(-1), { tokens_per_s: answer.tokens_per_s, bits_per_weight: answer.bits_per_weight });
  figures.forEach(draw);
}

// Only /metrics keeps the figures of another client's finished answer.
async function markOthers() {
  const text = await (await call("metrics")).text();
  const value = (name) => Number(text.match(new RegExp(`^dsa_edge_${name} (.+)$`, "m"))?.[1]) || null;
  const served = value('tokens_total{kind="completion"}') ?? 0;
  if (tokensServed !== null && served > tokensServed) {
    const answer = { tokens_per_s: value("tokens_per_second"), bits_per_weight: value("bits_per_weight") };
    markAnswer(answer, POLLS_PER_METRICS + 1);
  }
  tokensServed = served;
}

function showState(model, doing, ready, announcement) {
  write(element("model"), model);
  write(element("joint"), model && " · ");
  write(element("doing"), doing);
  element("doing").classList.toggle("ready", ready);
  write(element("announcement"), announcement);
}

function showReading(reading) {
  const work = reading.queue ? `working, ${reading.queue} waiting` : "working";
  const doing = !reading.ready ? "not ready" : reading.busy ? work : "ready";
  const heat = reading.temperature_c === null ? null : `${reading.temperature_c.toFixed(0)} °C`;
  const model = [reading.model, reading.backend, heat].filter(Boolean).join(" · ");
  showState(model, doing, reading.ready, reading.ready ? "The server is ready." : "The server is not ready.");
  write(element("key-hint"), "");
}

function showFailure(error) {
  const message = error instanceof Refusal ? error.message : NO_ANSWER;
  if (error.status === 401) write(element("key-hint"), message);
  const state = error.status === 401 ? "Locked" : message;
  showState("", state, false, state);
}

// `requests` are undefined while the server is away. `own` is this page's, whose row is marked and kept in view.
export function showQueue(requests, own) {
  const body = element("queue").tBodies[0];
  body.replaceChildren();
  element("no-requests").hidden = !requests;
  for (const request of requests ?? []) {
    const progress = Math.floor((100 * request.prefilled_tokens) / request.prompt_tokens);
    const state = request.state === "prefill" && progress ? `prefill ${progress}%` : request.state;
    const cells = [
      request === own ? `${state} (yours)` : state,
      request.priority,
      request.prompt_tokens,
      request.completion_tokens,
      `${request.age_s.toFixed(1)} s`,
    ];
    const row = body.insertRow();
    for (const value of cells) row.insertCell().append(value);
    if (request === own) row.ariaCurrent = "true";
  }
  const box = element("requests");
  const row = body.querySelector("[aria-current]");
  if (row && !box.matches(":hover, :focus")) box.scrollTop = row.offsetTop + row.offsetHeight - box.clientHeight;
}

// `listener` gets each reading with the time at which it was asked for. A failed one is empty.
export async function poll(listener) {
  const askedAt = performance.now();
  let reading = {};
  try {
    reading = await (await call("status")).json();
    showReading(reading);
  } catch (error) {
    showFailure(error);
  }
  listener(reading, askedAt);
  if (readings.push(reading) > POINTS) readings.shift();
  figures.forEach(draw);
  if (reading.ready && polls++ % POLLS_PER_METRICS === 0) await markOthers().catch(() => {}); // the next poll says why
  setTimeout(() => poll(listener), POLL_MS);
}

for (const figure of figures) figure.append(element("plot").content.cloneNode(true));
