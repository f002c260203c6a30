// The conversation and the next question's pictures: how they are shown, sent and kept for the tab.
//
// A picture is { name, url }. An exchange is { question, pictures, detail, thought, answer, ended, note, tokens,
// dropped }, in which `ended` is null until the answer ends, and then "done", "length", "full" or "stopped".

import { element, fromTemplate, write } from "./common.js";

const STORAGE_KEY = "dsa-edge";
const FIELDS = ["prompt", "mode", "most", "detail"];
const NEAR_END_PX = 8;

export const exchanges = [];
export const attached = [];
const box = element("conversation");
let following = true; // whether the view keeps to the conversation's end
let scrolledTo = 0;

// A browser's storage throws when it is full or forbidden, and the page must work on.
function attempt(work) {
  try {
    return work();
  } catch {
    return null;
  }
}

// Photographs soon pass the quota of sessionStorage. The tab's history entry takes far more, and outlives a reload too.
export function save() {
  const fields = FIELDS.map((id) => [id, element(id).value]);
  const saved = JSON.stringify({ exchanges, attached, fields });
  attempt(() => sessionStorage.removeItem(STORAGE_KEY));
  attempt(() => sessionStorage.setItem(STORAGE_KEY, saved));
  const fitted = attempt(() => STORAGE_KEY in sessionStorage);
  attempt(() => history.replaceState(fitted ? null : saved, ""));
}

export function restore() {
  const saved = JSON.parse(attempt(() => sessionStorage.getItem(STORAGE_KEY)) ?? history.state);
  if (!saved) return;
  for (const [id, value] of saved.fields) element(id).value = value;
  saved.exchanges.forEach(addExchange);
  setAttached(saved.attached);
}

// A browser cannot show every format that the model reads, such as TIFF. The name then stands alone.
function thumbnail({ name, url }) {
  const item = fromTemplate("picture");
  const image = item.querySelector("img");
  image.addEventListener("error", () => (image.hidden = true));
  image.alt = name;
  image.src = url;
  item.title = name;
  item.querySelector(".name").textContent = name;
  item.querySelector("button").ariaLabel = `Remove ${name}`;
  return item;
}

export function setAttached(pictures) {
  attached.splice(0, Infinity, ...pictures);
  const items = attached.map(thumbnail);
  items.forEach((item, index) => item.querySelector("button").addEventListener("click", () => detach(index)));
  element("attached").replaceChildren(...items);
  element("tray").hidden = !items.length;
}

function detach(index) {
  setAttached(attached.filter((_, other) => other !== index));
  const buttons = [...element("attached").querySelectorAll("button")];
  (buttons[index] ?? buttons.at(-1) ?? element("images")).focus();
  save();
}

export function addExchange(exchange) {
  exchanges.push(exchange);
  const article = fromTemplate("exchange");
  article.querySelector(".pictures").append(...exchange.pictures.map(thumbnail));
  article.querySelector(".question").textContent = exchange.question;
  article.querySelector(".dropped").hidden = !exchange.dropped;
  element("exchanges").append(article);
  following = true;
  showLatest();
}

export function removeLatest() {
  element("exchanges").lastElementChild.remove();
  return exchanges.pop();
}

// Text is appended where it can be, so that a reader's selection stays while the answer grows.
function grow(target, text) {
  const shown = target.textContent;
  if (shown && text.startsWith(shown)) target.firstChild.appendData(text.slice(shown.length));
  else target.textContent = text;
}

export function showLatest() {
  const { thought, answer, note } = exchanges.at(-1);
  const article = element("exchanges").lastElementChild;
  article.querySelector("details").hidden = !thought;
  grow(article.querySelector(".thought"), thought.trimStart());
  grow(article.querySelector(".answer"), answer.trimStart());
  write(article.querySelector(".note"), note);
}

// The exchanges that the model is told of. An earlier question that got no answer is left out.
export function toldExchanges() {
  const answered = exchanges.filter((exchange) => exchange === exchanges.at(-1) || exchange.ended || exchange.answer);
  return answered.filter((exchange) => !exchange.dropped);
}

// Marks the oldest exchanges, which the server dropped to fit the context. They stay in view, and are not sent again.
export function markDropped(messageCount) {
  for (const exchange of toldExchanges().slice(0, messageCount / 2)) {
    exchange.dropped = true;
    element("exchanges").children[exchanges.indexOf(exchange)].querySelector(".dropped").hidden = false;
  }
}

// The messages that ask the latest question.
export function messages() {
  const turns = toldExchanges().flatMap(({ question, pictures, detail, thought, answer }) => {
    const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url, detail } }));
    return [
      { role: "user", content: parts.length ? [...parts, { type: "text", text: question }] : question },
      { role: "assistant", content: answer, reasoning_content: thought },
    ];
  });
  return turns.slice(0, -1);
}

// Whatever makes the conversation longer or its box shorter, the view follows, unless the reader has scrolled back.
const resizes = new ResizeObserver(() => {
  if (following) box.scrollTop = box.scrollHeight;
});
resizes.observe(box);
resizes.observe(element("exchanges"));
box.addEventListener("scroll", () => {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_END_PX;
  following = atEnd || (following && box.scrollTop >= scrolledTo);
  scrolledTo = box.scrollTop;
});
