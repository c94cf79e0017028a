// The calls of all sessions that await a person.

import { post, sessionPath } from "./api.js";
import { callCard } from "./calls.js";
import { linkTo } from "./chat.js";
import { byId, el, icon, keepInStep } from "./dom.js";
import { dotted, when } from "./format.js";
import { Pages } from "./paging.js";
import { sessions } from "./sessions.js";
import { awaited } from "./turn.js";

function entry(waiting) {
  if (!waiting) {
    const about = el("p.dim", {}, "Calls that need approval, and agents' questions, appear here.");
    return el("div.nothing", {}, icon("inbox"), el("h2", {}, "Nothing is waiting for you"), about);
  }
  const { info, call } = waiting;
  async function decide(decision) {
    await post(sessionPath(info.session_id, "resume"), { decisions: { [call.id]: decision }, detach: true });
    await Promise.all([inbox.refresh(), sessions.refresh()]);
    (byId("waiting").querySelector("a") ?? byId("open-inbox")).focus();
  }
  const link = el("a", { href: linkTo(info.session_id) }, info.session_id);
  const about = el("span.dim", {}, dotted(call.agent_id || info.agent_id, when(info.updated)));
  const source = el("p.source", {}, link, about);
  return el("article", {}, source, callCard({ ...call, state: awaited(call) }, decide));
}

export const inbox = new Pages("approvals", byId("inbox-pages"), ({ rows, hasOlder, isFirst }) => {
  const waiting = rows.flatMap((info) => info.calls.map((call) => ({ info, call })));
  const keyOf = (each) => JSON.stringify([each?.info.session_id, each?.call]);
  if (!byId("inbox").hidden) {
    // A call that arrives goes to the end, so that it does not push its button under the pointer.
    const places = new Map([...byId("waiting").children].map((node, at) => [node.itemKey, at]));
    waiting.sort((a, b) => (places.get(keyOf(a)) ?? places.size) - (places.get(keyOf(b)) ?? places.size));
  }
  keepInStep(byId("waiting"), waiting.length ? waiting : [null], keyOf, entry);
  byId("inbox-count").textContent = `${waiting.length}${hasOlder || !isFirst ? "+" : ""}`;
  byId("inbox-count").hidden = !waiting.length;
});
