// Draws the open session: its heading, its turns, or the welcome of a new one.

import { composer } from "./composer.js";
import { button, byId, el, fill, keepInStep } from "./dom.js";
import { badge, count, dotted, sessionState, spent } from "./format.js";
import { markdown } from "./markdown.js";
import { turnView } from "./turn-view.js";

const NEAR_END_PX = 80;
const scroller = byId("scroller");

export function setHeading(title, ...facts) {
  document.title = `${title} · OpenAgents`;
  fill(byId("title"), title);
  fill(byId("facts"), facts);
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

/** Code in an agent's description is offered as a message to try. */
export function drawWelcome({ id, name, description }) {
  const about = el("div.markdown.dim", {}, markdown(description || "Send a message to begin."));
  for (const code of about.querySelectorAll("p > code")) {
    code.replaceWith(button(code.textContent, () => composer.put(code.textContent), "example"));
  }
  const logo = el("img", { src: "console/icon.svg", alt: "", width: 48, height: 48 });
  fill(byId("welcome"), logo, el("h2", {}, name || id), about);
}

export function drawChat(chat) {
  const { info, last, turns } = chat;
  const fromEnd = scroller.scrollHeight - scroller.scrollTop;
  const wasAtEnd = fromEnd - scroller.clientHeight < NEAR_END_PX;
  const oldFirst = byId("turns").firstChild;

  const state = last && last.status !== "unfinished" ? last.status : info && sessionState(info);
  const totals = dotted(last && count(last.index + 1, "turn"), spent(info?.usage));
  const doubt = info?.in_doubt.length > 0 && badge("doubt");
  setHeading(chat.isNew ? "New chat" : chat.id, state && badge(state), doubt, el("span", {}, totals));
  byId("session-actions").hidden = !(info || last);
  byId("welcome").hidden = !chat.isNew;
  byId("earlier").hidden = !turns[0]?.index;
  composer.show(last?.status);

  const queuedView = ({ text }) => el("div.asked-row", {}, el("div.bubble.steer.queued", { dir: "auto" }, text));
  const view = (item) => (chat.queued.includes(item) ? queuedView(item) : turnView(item, chat));
  keepInStep(byId("turns"), [...turns, ...chat.queued], (item) => item, view);
  for (const node of byId("turns").children) node.update?.();

  const wasPrepended = oldFirst?.isConnected && oldFirst !== byId("turns").firstChild;
  if (wasPrepended) scroller.scrollTop = scroller.scrollHeight - fromEnd;
  else if (wasAtEnd || !oldFirst?.isConnected) scrollToEnd();
}
