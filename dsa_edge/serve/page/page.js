const POLL_MS = 500, POINTS = 120, PATIENCE_MS = 5000;
const element = (id) => document.getElementById(id);
const figures = [...document.querySelectorAll("figure")];
const history = [];
let running = null;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (element("key").value) headers.Authorization = `Bearer ${element("key").value}`;
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) element("key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// A missing reading breaks the line.
function draw(figure) {
  const { key, digits, top } = figure.dataset;
  const values = history.map((reading) => reading[key] ?? null);
  const most = Number(top) || Math.max(...values) || 1;
  const steps = values.map((value, index) => {
    if (value === null) return "";
    const point = `${(240 * (POINTS - values.length + index)) / (POINTS - 1)},${100 - (100 * value) / most}`;
    return (values[index - 1] ?? null) === null ? `M${point}h0` : `L${point}`;
  });
  const path = steps.join("");
  figure.querySelector("path").setAttribute("d", path);
  figure.querySelector("output").textContent = values.at(-1)?.toFixed(digits) ?? "–";
  figure.querySelector("small").textContent = path ? `0 to ${most.toFixed(digits)}, the last minute` : "No readings";
}

async function poll() {
  let reading = {};
  try {
    reading = await (await call("status", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    const doing = !reading.ready ? "not ready" : reading.busy ? `working, ${reading.queue} waiting` : "ready";
    const heat = reading.temperature_c === null ? null : `${reading.temperature_c.toFixed(0)} °C`;
    element("state").textContent = [reading.model, reading.backend, heat, doing].filter(Boolean).join(" · ");
  } catch (error) {
    element("state").textContent = error.name === "Error" ? error.message : "The server does not answer.";
  }
  if (history.push(reading) > POINTS) history.shift();
  figures.forEach(draw);
  setTimeout(poll, POLL_MS);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const parts = (pending + read.value).split("\n\n");
    pending = parts.pop();
    for (const part of parts) if (part !== "data: [DONE]") yield JSON.parse(part.slice("data: ".length));
  }
}

function summarize({ usage, dsa_edge: ours }) {
  return [
    `${usage.completion_tokens} tokens`,
    ours.tokens_per_s && `${ours.tokens_per_s.toFixed(1)} tokens/s`,
    ours.activation_rate && `activation rate ${ours.activation_rate.toFixed(3)}`,
    ours.joules_per_token && `${ours.joules_per_token.toFixed(2)} J a token`,
    ours.rule && `rule ${ours.rule}`,
  ].filter(Boolean).join(" · ");
}

function setRunning(controller) {
  running = controller;
  element("send").disabled = controller !== null;
  element("stop").disabled = controller === null;
}

async function ask(event) {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  const answer = element("answer"), summary = element("summary");
  answer.textContent = summary.textContent = summary.className = "";
  const body = JSON.stringify({
    messages: [{ role: "user", content: element("prompt").value }],
    mode: element("mode").value || null,
    temperature: 0,
    max_tokens: 512,
    stream: true,
    stream_options: { include_usage: true },
  });
  try {
    for await (const chunk of events(await call("v1/chat/completions", { method: "POST", body, signal: running.signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      answer.append(chunk.choices[0]?.delta.content ?? "");
      if (chunk.usage) summary.textContent = summarize(chunk);
    }
  } catch (error) {
    summary.textContent = error.name === "AbortError" ? "Stopped." : error.message;
    summary.className = error.name === "AbortError" ? "" : "error";
  }
  setRunning(null);
}

for (const figure of figures) figure.append(element("plot").content.cloneNode(true));
element("ask").addEventListener("submit", ask);
element("stop").addEventListener("click", () => running?.abort());
element("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("ask").requestSubmit();
});
poll();
