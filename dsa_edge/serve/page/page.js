const POLL_MS = 500, POINTS = 120, PATIENCE_MS = 5000, POLLS_PER_METRICS = 4;
const SUMMARY_PX = 100, LEAST_ANSWER_PX = 140;
const NO_ANSWER = "The server does not answer.";
const element = (id) => document.getElementById(id);
const figures = [...document.querySelectorAll("figure")];
const history = [];
const messages = []; // of the conversation, which only this page holds
let running = null; // the request in flight: its controller, when the server took it, and what it is writing
let afterRecovery = null; // what replaces an error in the summary once the server is ready again
let polls = 0, tokensServed = null;

// The server refused a request, and said why.
class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// A screen reader reads a status region out at each write, even of the same text.
function write(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

function report(text, kind = "", recovered = null) {
  write(element("summary"), text);
  element("summary").className = kind;
  afterRecovery = recovered;
}

function keyAdvice(key) {
  if (!key) return "Enter the server's API key.";
  const odd = key.match(/[^ -~]/u)?.[0];
  if (!odd) return "The server refuses this key.";
  const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `The server refuses this key. It holds ${odd} (U+${code}), which may have come from pasting.`;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" }, key = element("key").value.trim();
  // A header holds bytes, and fetch throws for any character past U+00FF.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    element("key-field").hidden = false;
    throw new Refusal(keyAdvice(key), 401);
  }
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Refusal(body?.error?.message ?? `The server gave the status ${response.status}.`, response.status);
}

// A missing reading breaks the line, and one that stands alone is a dot.
function draw(figure) {
  const { key, digits, top } = figure.dataset, latest = history.at(-1);
  const values = history.map((reading) => reading[key] ?? null);
  const most = Number(top) || Math.max(...values) || 1;
  let line = "", dots = "";
  values.forEach((value, index) => {
    if (value === null) return;
    const point = `${(240 * (POINTS - values.length + index)) / (POINTS - 1)},${100 - (100 * value) / most}`;
    const first = (values[index - 1] ?? null) === null;
    line += first ? `M${point}h0` : `L${point}`;
    if (first && (values[index + 1] ?? null) === null) dots += `M${point}h0`;
  });
  const noSensor = !line && Boolean(latest.ready) && "sensor" in figure.dataset;
  const whyEmpty = noSensor ? "No sensor" : !latest.ready ? "No readings" : latest.busy ? "No tokens yet" : "Idle";
  figure.classList.toggle("no-sensor", noSensor);
  figure.querySelector(".line").setAttribute("d", line);
  figure.querySelector(".dots").setAttribute("d", dots);
  write(figure.querySelector("output"), values.at(-1)?.toFixed(digits) ?? "–");
  write(figure.querySelector("small"), line ? `0 to ${most.toFixed(digits)}, last minute` : whyEmpty);
}

// An answer can begin and end between two polls. Its own figures then stand for it.
function mark(answer, readings) {
  if (!history.length || history.slice(-readings).some((reading) => reading.tokens_per_s)) return;
  Object.assign(history.at(-1), { tokens_per_s: answer.tokens_per_s, activation_rate: answer.activation_rate });
  figures.forEach(draw);
}

// Only /metrics keeps the figures of another client's finished answer.
async function markOthers() {
  const text = await (await call("metrics", { signal: AbortSignal.timeout(PATIENCE_MS) })).text();
  const value = (name) => Number(text.match(new RegExp(`^dsa_edge_${name} (.+)$`, "m"))?.[1]) || null;
  const served = value('tokens_total{kind="completion"}') ?? 0;
  if (tokensServed !== null && served > tokensServed) {
    mark({ tokens_per_s: value("tokens_per_second"), activation_rate: value("activation_rate") }, POLLS_PER_METRICS + 1);
  }
  tokensServed = served;
}

function showState(model, doing, announcement) {
  write(element("model"), model);
  write(element("joint"), model && " · ");
  write(element("doing"), doing);
  write(element("announcement"), announcement);
}

function showQueue(requests) {
  const body = element("queue").tBodies[0];
  body.replaceChildren();
  for (const { state, priority, prompt_tokens, completion_tokens, age_s } of requests) {
    const row = body.insertRow();
    for (const value of [state, priority, prompt_tokens, completion_tokens, age_s.toFixed(1)]) row.insertCell().append(value);
  }
  element("queue").hidden = !requests.length;
}

function showReading(reading, askedAt) {
  const work = reading.queue ? `working, ${reading.queue} waiting` : "working";
  const heat = reading.temperature_c === null ? "" : `${reading.temperature_c.toFixed(0)} °C · `;
  const doing = !reading.ready ? "not ready" : reading.busy ? work : "ready";
  const model = [reading.model, reading.backend].filter(Boolean).join(" · ");
  showState(model, heat + doing, reading.ready ? "The server is ready." : "The server is not ready.");
  write(element("key-hint"), "");
  element("image-field").hidden = !reading.reads_images;
  if (running?.writing) report(running.writing);
  else if (running && running.takenAt < askedAt) {
    // Our request is in the queue or in the model, so with an empty queue it is in the model.
    report(reading.queue ? `Waiting, with ${reading.queue} in the queue…` : "Reading the prompt…");
  } else if (afterRecovery !== null && reading.ready) report(afterRecovery, afterRecovery && "cut");
}

function showFailure(error) {
  const message = error instanceof Refusal ? error.message : NO_ANSWER;
  if (error.status === 401) write(element("key-hint"), message);
  const state = error.status === 401 ? "Locked" : message;
  showState("", state, state);
  if (running && !(error instanceof Refusal)) report(NO_ANSWER, "error");
}

async function poll() {
  let reading = {};
  const askedAt = performance.now();
  try {
    reading = await (await call("status", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    showReading(reading, askedAt);
  } catch (error) {
    showFailure(error);
  }
  showQueue(reading.requests ?? []);
  if (history.push(reading) > POINTS) history.shift();
  figures.forEach(draw);
  if (reading.ready && polls++ % POLLS_PER_METRICS === 0) await markOthers().catch(() => {}); // the next poll says why
  setTimeout(poll, POLL_MS);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const parts = (pending + read.value).split("\n\n");
    pending = parts.pop();
    for (const part of parts) if (part.startsWith("data: {")) yield JSON.parse(part.slice("data: ".length));
  }
}

function summarize({ usage, dsa_edge: ours }, reason, most) {
  const limit = usage.completion_tokens >= most ? "at Max tokens" : "since the context is full";
  const parts = [
    reason === "length" && `Cut short ${limit}`,
    `${usage.completion_tokens} ${usage.completion_tokens === 1 ? "token" : "tokens"}`,
    ours.queue_s >= 0.1 && `${ours.queue_s.toFixed(1)} s in the queue`,
    ours.tokens_per_s && `${ours.tokens_per_s.toFixed(1)} tokens/s`,
    ours.activation_rate && `activation rate ${ours.activation_rate.toFixed(3)}`,
    ours.tokens_per_step > 1 && `${ours.tokens_per_step.toFixed(2)} tokens a step`,
    ours.bytes_per_token && `${(ours.bytes_per_token / 1e6).toPrecision(4)} MB a token`,
    ours.joules_per_token && `${ours.joules_per_token.toFixed(2)} J a token`,
    ours.rule && `rule ${ours.rule}`,
  ];
  report(parts.filter(Boolean).join(" · "), reason === "length" ? "cut" : "");
}

// The conversation gets the room under the buttons, so that Stop, its end and the summary are in view together.
function makeRoom() {
  const room = () => innerHeight - element("ask").getBoundingClientRect().bottom - SUMMARY_PX;
  if (room() < LEAST_ANSWER_PX) {
    document.body.style.minHeight = `${scrollY + innerHeight + LEAST_ANSWER_PX - room()}px`;
    scrollBy(0, LEAST_ANSWER_PX - room());
  }
  element("conversation").style.maxHeight = `${Math.max(room(), LEAST_ANSWER_PX)}px`;
}

// The conversation follows its own end, unless the reader has scrolled back.
function extend(exchange, { content, reasoning_content: thought }) {
  const box = element("conversation"), atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  if (thought) exchange.querySelector("details").hidden = false;
  exchange.querySelector(".thought").append(thought ?? "");
  exchange.querySelector(".answer").append(content ?? "");
  if (atEnd) box.scrollTop = box.scrollHeight;
}

function beginExchange(question) {
  const box = element("conversation"), exchange = element("exchange").content.firstElementChild.cloneNode(true);
  exchange.querySelector(".question").textContent = question;
  box.append(exchange);
  box.scrollTop = box.scrollHeight;
  element("prompt").value = "";
  return exchange;
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Refusal(`${file.name} could not be read. Choose it again.`, 400));
    reader.readAsDataURL(file);
  });
}

async function showImages(exchange) {
  for (const file of element("images").files) {
    const image = Object.assign(new Image(), { src: await asDataUrl(file), alt: file.name });
    exchange.querySelector(".question").before(image);
  }
}

function questionOf(exchange) {
  const text = exchange.querySelector(".question").textContent;
  const images = [...exchange.querySelectorAll("img")].map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

// A question that got no answer at all leaves the conversation, and returns to the prompt's field.
function endExchange(exchange, answered) {
  const [question, thought, answer] = [...exchange.querySelectorAll("p")].map((part) => part.textContent);
  if (answered || thought || answer) {
    messages.push(questionOf(exchange), { role: "assistant", content: answer, reasoning_content: thought });
    element("images").value = "";
  } else {
    exchange.remove();
    element("prompt").value = [question, element("prompt").value].filter(Boolean).join("\n");
  }
}

function forget() {
  messages.length = 0;
  element("conversation").replaceChildren();
  report("");
  setRunning(null);
  element("prompt").focus();
}

function setRunning(request) {
  running = request;
  element("send").disabled = request !== null;
  element("images").disabled = request !== null;
  element("stop").disabled = request === null;
  element("forget").hidden = request !== null || !messages.length;
}

async function receive(exchange, most) {
  const body = JSON.stringify({
    messages: [...messages, questionOf(exchange)],
    mode: element("mode").value || null,
    temperature: 0,
    max_tokens: most,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.controller.signal });
  running.takenAt = performance.now();
  let reason = null;
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code === "unavailable" ? 503 : 500);
    if (chunk.usage) {
      mark(chunk.dsa_edge, 2);
      return summarize(chunk, reason, most);
    }
    reason = chunk.choices[0].finish_reason;
    const { delta } = chunk.choices[0];
    if (delta.content || delta.reasoning_content) {
      running.writing = delta.content ? "Writing…" : "Thinking…";
      report(running.writing);
      extend(exchange, delta);
    }
  }
  throw new Error("The stream ended before its usage.");
}

async function ask(event) {
  event.preventDefault();
  if (running) return;
  setRunning({ controller: new AbortController(), takenAt: Infinity, writing: false });
  report("Sending…");
  if (matchMedia("(pointer: coarse)").matches) element("prompt").blur(); // the keyboard would cover the answer
  makeRoom();
  const exchange = beginExchange(element("prompt").value);
  let answered = false;
  try {
    await showImages(exchange);
    await receive(exchange, element("most").valueAsNumber);
    answered = true;
  } catch (error) {
    const recovered = running.writing ? "Cut short, since the server was away. Send it again." : "";
    if (error.name === "AbortError") report("Stopped.");
    else if (!(error instanceof Refusal)) report(NO_ANSWER, "error", recovered);
    else report(error.message, "error", [401, 502, 503, 504].includes(error.status) ? recovered : null);
  }
  endExchange(exchange, answered);
  setRunning(null);
}

for (const figure of figures) figure.append(element("plot").content.cloneNode(true));
element("ask").addEventListener("submit", ask);
element("forget").addEventListener("click", forget);
addEventListener("resize", () => running && makeRoom());
element("stop").addEventListener("click", () => running?.controller.abort());
element("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("ask").requestSubmit();
});
poll();
