// What the page's parts share: finding and writing elements, and calling the daemon.

export const NO_ANSWER = "The server does not answer.";
export const PATIENCE_MS = 5000;

export const element = (id) => document.getElementById(id);
export const fromTemplate = (id) => element(id).content.firstElementChild.cloneNode(true);
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// A screen reader reads a status region out at each write, even of the same text.
export function write(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

// The server refused a request, and said why.
export class Refusal extends Error {
  constructor(message, status, code = null) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

function keyAdvice(key) {
  if (!key) return "Enter the server's API key.";
  const odd = key.match(/[^ -~]/u)?.[0];
  if (!odd) return "The server refuses this key.";
  const code = odd.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
  return `The server refuses this key. It holds ${odd} (U+${code}), which may have come from pasting.`;
}

// Fetches with the key. It gives up after a while, unless the caller has a signal of its own.
export async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = element("key").value.trim();
  // A header holds bytes, and fetch throws for any character past U+00FF.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    element("key-field").hidden = false;
    throw new Refusal(keyAdvice(key), 401);
  }
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  const message = body?.error?.message ?? `The server gave the status ${response.status}.`;
  throw new Refusal(message, response.status, body?.error?.code);
}

// The objects of a stream of server-sent events.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = "", read; !(read = await reader.read()).done; ) {
    const parts = (pending + read.value).split("\n\n");
    pending = parts.pop();
    for (const part of parts) if (part.startsWith("data: {")) yield JSON.parse(part.slice("data: ".length));
  }
}
