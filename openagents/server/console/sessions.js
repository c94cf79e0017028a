// The list of sessions.

import { linkTo } from "./chat.js";
import { action, byId, el, keepInStep } from "./dom.js";
import { badge, sessionState, spent, when } from "./format.js";
import { Pages } from "./paging.js";

function row(info) {
  if (!info) return el("li.empty", {}, "No sessions here yet.");
  const name = el("span.name", { title: info.session_id }, info.session_id);
  const facts = [el("span.dim", {}, spent(info.usage)), el("time.dim", {}, when(info.updated))];
  return el("li", {}, el("a", { href: linkTo(info.session_id) }, name, badge(sessionState(info)), facts));
}

export function markCurrentPlace() {
  for (const link of byId("sidebar").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === location.hash ? "page" : null;
  }
}

export const sessions = new Pages("sessions", byId("session-pages"), ({ rows }) => {
  const focused = byId("sessions").querySelector(":focus")?.hash;
  keepInStep(byId("sessions"), rows.length ? rows : [null], (info) => JSON.stringify(info), row);
  [...byId("sessions").querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
  markCurrentPlace();
});

byId("filter").onchange = (event) => action(() => sessions.filter({ status: event.target.value }))();
