// Asks the model, and says what becomes of each question.

import { NO_ANSWER, PATIENCE_MS, Refusal, call, count, element, events, write } from "./common.js";
import * as conversation from "./conversation.js";
import { markAnswer, poll, showQueue } from "./readings.js";

const { attached, exchanges } = conversation;
const CUT_OFF = "The answer was interrupted.";
const STOPPED = "Stopped.";
const FULL = "The conversation is full.";
const SEND_AGAIN = { label: "Send again", act: sendAgain };
const START_ANEW = { label: "Start a new one", act: forget };
const ASK_ANEW = { label: "Ask in a new one", act: askAnew };
const touchScreen = matchMedia("(pointer: coarse)");

let server = {}; // the latest reading that arrived
let running = null; // the request in flight
let offered = null; // what the button beside the summary does
let afterRecovery = null; // what replaces an error in the summary once the server is ready again
let attaching = Promise.resolve(); // until the chosen files are read

function report(text, kind = "", offer = null, recovered = null) {
  write(element("summary"), text);
  element("summary").className = kind;
  write(element("offer"), offer?.label ?? "");
  element("offer").hidden = !offer;
  offered = offer;
  afterRecovery = recovered;
}

// Says how the latest exchange ended.
function reportLatest() {
  const latest = exchanges.at(-1);
  if (!latest) report("");
  else if (!latest.ended) report(CUT_OFF, "cut", SEND_AGAIN);
  else if (latest.ended === "full") report(latest.note, "cut", START_ANEW);
  else report(latest.note, latest.ended === "length" ? "cut" : "");
}

function showControls() {
  const tokens = exchanges.findLast((exchange) => exchange.tokens)?.tokens ?? 0;
  const context = server.context ?? 0;
  Object.assign(element("filled"), { max: context, high: 0.85 * context, value: tokens });
  const filled = `${Math.min(tokens, context).toLocaleString("en")} of ${count(context, "token")}`;
  write(element("filled-text"), context ? filled : "");
  element("image-field").hidden = !server.reads_images;
  element("send").disabled = running !== null;
  element("stop").disabled = running === null;
  element("forget").disabled = running !== null || !(exchanges.length || attached.length);
}

// A phone's keyboard would cover the answer. Elsewhere the focus must not be left on a button that is disabled.
function settleFocus() {
  if (touchScreen.matches) element("prompt").blur();
  else element("prompt").focus();
}

function describe(own, requests) {
  if (own.state === "preempted") return "Paused for a more urgent request…";
  if (own.state === "encode") return "Looking at the images…";
  if (own.state === "prefill") return "Reading the prompt…";
  if (own.state === "decode") return running.writing;
  const isRunning = ({ state }) => !["waiting", "preempted"].includes(state);
  const ahead = requests.filter((other, index) => index < requests.indexOf(own) || isRunning(other));
  return ahead.length ? `Waiting behind ${count(ahead.length, "request")}…` : "Waiting…";
}

function onReading(reading, askedAt) {
  const requests = reading.requests ?? [];
  const own = requests.find(({ id }) => running?.id?.endsWith(id));
  if (reading.requests) server = reading;
  showQueue(reading.requests, own);
  showControls();
  if (!running) {
    if (afterRecovery && reading.ready) afterRecovery();
  } else if (running.heardAt > askedAt) {
    running.missingSince = null; // the stream's news is later than this reading
  } else if (own) {
    running.missingSince = null;
    report(describe(own, requests));
  } else if (!reading.requests) {
    report(NO_ANSWER, "error");
  } else if (running.id) {
    // A board that lost power closes no connection. Once it is back, it knows nothing of this request.
    running.missingSince ??= askedAt;
    if (askedAt - running.missingSince > PATIENCE_MS) running.controller.abort();
  }
}

function finish(exchange, { usage, dsa_edge: ours }, reason, most) {
  if (reason !== "length") exchange.ended = "done";
  else exchange.ended = usage.completion_tokens >= most ? "length" : "full";
  const parts = [
    { length: "Cut short at Max tokens", full: "Cut short, since the conversation is full" }[exchange.ended],
    count(usage.completion_tokens, "token"),
    ours.queue_s >= 0.1 && `${ours.queue_s.toFixed(1)} s in the queue`,
    ours.first_token_s && `first in ${ours.first_token_s.toFixed(2)} s`,
    ours.tokens_per_s && `${ours.tokens_per_s.toFixed(1)} tokens/s`,
    ours.bits_per_weight && `${ours.bits_per_weight.toFixed(2)} bits a weight`,
    ours.tokens_per_step > 1 && `${ours.tokens_per_step.toFixed(2)} tokens a step`,
    ours.bytes_per_token && `${(ours.bytes_per_token / 1e6).toPrecision(4)} MB a token`,
    ours.joules_per_token && `${ours.joules_per_token.toFixed(2)} J a token`,
    ours.dropped_messages && `${count(ours.dropped_messages, "earlier message")} dropped`,
    ours.rule && `rule ${ours.rule}`,
  ];
  conversation.markDropped(ours.dropped_messages);
  exchange.note = parts.filter(Boolean).join(" · ");
  exchange.tokens = usage.total_tokens;
  markAnswer(ours);
}

async function receive(exchange) {
  const most = element("most").valueAsNumber;
  const request = {
    messages: conversation.messages(),
    mode: element("mode").value || null,
    temperature: 0,
    on_overflow: "drop-oldest",
    max_tokens: most,
    stream: true,
    stream_options: { include_usage: true },
  };
  const body = JSON.stringify(request);
  // The server would hang up on the upload, and a browser then shows no reason.
  if (new Blob([body]).size > server.max_body_bytes) {
    throw new Refusal(`The question is over the limit of ${server.max_body_bytes >> 20} MiB. Send less at once.`, 413);
  }
  const response = await call("v1/chat/completions", { method: "POST", body, signal: running.controller.signal });
  let reason = null;
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Refusal(chunk.error.message, chunk.error.code === "unavailable" ? 503 : 500);
    if (chunk.usage) return finish(exchange, chunk, reason, most);
    running.id = chunk.id;
    running.heardAt = performance.now();
    reason = chunk.choices[0].finish_reason;
    const { content, reasoning_content: thought } = chunk.choices[0].delta;
    if (!content && !thought) continue;
    exchange.thought += thought ?? "";
    exchange.answer += content ?? "";
    conversation.showLatest();
    running.writing = content ? "Writing…" : "Thinking…";
    report(running.writing);
  }
  throw new Error("The stream ended before its usage.");
}

// The latest question leaves the conversation, and returns to the form with all its pictures but `refused`.
function takeBack(refused = null) {
  const { question, pictures } = conversation.removeLatest();
  element("prompt").value = [question, element("prompt").value].filter(Boolean).join("\n");
  conversation.setAttached([...pictures.filter((picture) => picture !== refused), ...attached]);
}

// Whether a question's text would fit a new conversation. In doubt, it would.
async function fitsAlone(question) {
  try {
    const body = JSON.stringify({ messages: [{ role: "user", content: question }] });
    const reply = await (await call("tokenize", { method: "POST", body })).json();
    return reply.count <= reply.max_model_len;
  } catch (error) {
    return ![400, 413].includes(error.status);
  }
}

// The server found fault with the request, so sending it again would not help.
async function onRefusal(exchange, error) {
  const told = conversation.toldExchanges();
  const numbered = error.message.match(/\bimage (\d+)/i); // the server counts through the whole conversation
  const picture = numbered && told.flatMap(({ pictures }) => pictures)[numbered[1] - 1];
  const message = picture ? error.message.replace(numbered[0], () => picture.name) : error.message;
  const tooMuch = error.status === 413 || ["context_length_exceeded", "too_many_images"].includes(error.code);
  const full = tooMuch && told.length > 1 && (await fitsAlone(exchange.question));
  const blind = server.reads_images === false && told.slice(0, -1).some(({ pictures }) => pictures.length);
  takeBack(picture);
  if (full) report(`${FULL} This question does not fit in it.`, "cut", ASK_ANEW);
  else if (blind) report("This model cannot read the conversation's images.", "cut", ASK_ANEW);
  else report(message, "error", null, error.status === 401 ? reportLatest : null);
}

async function onFailure(exchange, error) {
  if (running.controller.signal.reason === STOPPED) {
    Object.assign(exchange, { ended: "stopped", note: STOPPED });
    if (!exchange.thought && !exchange.answer) takeBack();
    report(STOPPED);
  } else if (!(error instanceof Refusal)) {
    report(NO_ANSWER, "error", SEND_AGAIN, reportLatest);
  } else if (error.status >= 500 || [408, 429].includes(error.status)) {
    report(error.message, "error", SEND_AGAIN, error.status > 500 ? reportLatest : null);
  } else {
    await onRefusal(exchange, error);
  }
}

async function ask({ question, pictures, detail }) {
  const exchange = { question, pictures, detail, thought: "", answer: "", ended: null, note: CUT_OFF, tokens: 0 };
  running = { controller: new AbortController(), id: null, heardAt: 0, missingSince: null, writing: "Writing…" };
  conversation.addExchange(exchange);
  conversation.save();
  report("Sending…");
  settleFocus();
  showControls();
  try {
    await receive(exchange);
    reportLatest();
  } catch (error) {
    await onFailure(exchange, error);
  }
  if (exchanges.length) conversation.showLatest();
  if (document.activeElement === element("stop")) settleFocus();
  running = null;
  showControls();
  conversation.save();
}

async function send(event) {
  event.preventDefault();
  await attaching;
  const asked = { question: element("prompt").value, pictures: [...attached], detail: element("detail").value };
  if (running) return;
  if (!asked.question.trim() && !asked.pictures.length) return element("prompt").focus();
  element("prompt").value = "";
  conversation.setAttached([]);
  ask(asked);
}

function stop() {
  running?.controller.abort(STOPPED);
}

function sendAgain() {
  if (element("ask").reportValidity()) ask(conversation.removeLatest());
}

function clearExchanges() {
  while (exchanges.length) conversation.removeLatest();
}

function askAnew() {
  clearExchanges();
  report("");
  element("ask").requestSubmit();
}

function forget() {
  clearExchanges();
  conversation.setAttached([]);
  conversation.save();
  report("");
  settleFocus();
  showControls();
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read. Choose it again.`));
    reader.readAsDataURL(file);
  });
}

async function readPicture(file) {
  const most = (3 / 4) * server.max_body_bytes; // base64 takes four characters for three bytes
  if (file.size > most) throw new Error(`${file.name} is over the limit of ${most >> 20} MiB. Scale it down.`);
  if (!file.size) throw new Error(`${file.name} is empty. Save or copy it again.`);
  return { name: file.name, url: await asDataUrl(file) };
}

function attach(files) {
  attaching = attaching.then(async () => {
    const results = await Promise.allSettled(files.map(readPicture));
    conversation.setAttached([...attached, ...results.flatMap((result) => result.value ?? [])]);
    const problems = results.flatMap((result) => result.reason?.message ?? []);
    if (problems.length) report(problems.join(" "), "error", offered);
    showControls();
    conversation.save();
  });
}

// Files that are dropped or pasted. A browser would leave the page to show a dropped one.
function onTransfer(event, transfer) {
  if (!transfer.types.includes("Files")) return;
  // Text from a document or a spreadsheet comes with a picture of it.
  if (transfer.types.includes("text/plain") && transfer.types.includes("text/html") && event.type === "paste") return;
  event.preventDefault();
  if (event.type === "dragover") return;
  if (server.reads_images) attach([...transfer.files]);
  else report("This model reads text only.", "error", offered);
}

element("ask").addEventListener("submit", send);
element("forget").addEventListener("click", forget);
element("offer").addEventListener("click", () => offered.act());
element("stop").addEventListener("click", stop);
element("images").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // so that the same file can be chosen again
});
element("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("ask").requestSubmit();
});
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
addEventListener("paste", (event) => onTransfer(event, event.clipboardData));
addEventListener("dragover", (event) => onTransfer(event, event.dataTransfer));
addEventListener("drop", (event) => onTransfer(event, event.dataTransfer));
addEventListener("beforeunload", conversation.save);
addEventListener("pagehide", conversation.save); // iOS has no beforeunload

write(element("address"), new URL("v1", location.href).href);
conversation.restore();
reportLatest();
showControls();
poll(onReading);
