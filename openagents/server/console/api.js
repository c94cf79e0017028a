// Talks to the server: the key, errors, event streams, and whether it can be reached.

import { askForKey } from "./dialogs.js";
import { byId } from "./dom.js";

const KEY_NAME = `openagents key ${location.pathname}`;
const RETRY_MS = 1000;
let askingForKey = null;

export class Away extends Error {
  constructor() {
    super("The server did not answer. Try again when it is back.");
    byId("away").hidden = false;
  }
}

/** Filled in from the server before anything is drawn. */
export const caller = { name: null, operator: false };
export const isAway = () => !byId("away").hidden;
export const pause = (ms = RETRY_MS) => new Promise((resolve) => setTimeout(resolve, ms));
export const sessionPath = (id, verb) => `sessions/${encodeURIComponent(id)}${verb ? `/${verb}` : ""}`;

export function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(6)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Keeps the digits of an integer too long for a double, such as an id in a call's arguments. */
export function parseJson(text) {
  const isRounded = (value) => Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON;
  return JSON.parse(text, (_, value, context) => (isRounded(value) ? JSON.rawJSON(context.source) : value));
}

async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : new Away();
  }
}

async function request(method, path, { query = {}, body, headers, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== ""));
  for (;;) {
    await askingForKey;
    const key = sessionStorage.getItem(KEY_NAME);
    const response = await reaching(
      fetch(`v1/${path}${search.size ? `?${search}` : ""}`, {
        method,
        signal,
        cache: "no-store",
        body: body && JSON.stringify(body),
        headers: {
          ...headers,
          ...(body && { "content-type": "application/json" }),
          ...(key && { authorization: `Bearer ${key}` }),
        },
      }),
    );
    const failure = response.ok ? null : (await response.json().catch(() => null))?.error;
    if (response.status >= 502 && !failure) throw new Away(); // a proxy answered in its place
    byId("away").hidden = true;
    if (response.ok) return response;
    if (response.status !== 401) throw new Error(failure?.message ?? `The server answered ${response.status}.`);
    if (key === sessionStorage.getItem(KEY_NAME)) {
      askingForKey ??= askForKey(key !== null).then((given) => {
        sessionStorage.setItem(KEY_NAME, given);
        askingForKey = null;
      });
    }
  }
}

async function json(method, path, options) {
  const text = await reaching((await request(method, path, options)).text());
  return text ? parseJson(text) : null;
}

export const get = (path, query, signal) => json("GET", path, { query, signal });
export const post = (path, body, headers) => json("POST", path, { body, headers });
export const remove = (path) => json("DELETE", path);

/** For requests that are safe to repeat: waits for the server if it is away. */
export async function patiently(work) {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (!(error instanceof Away)) throw error;
      await pause();
    }
  }
}

/** EventSource cannot send a key, so the stream is read here. */
async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let fields = {};
  for (let read; !(read = await reaching(reader.read())).done; ) {
    const lines = read.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (line) {
        const colon = line.indexOf(":");
        fields[line.slice(0, colon)] = line.slice(colon + 1).trim();
      } else {
        if (fields.data) yield { name: fields.event, cursor: fields.id, value: parseJson(fields.data) };
        fields = {};
      }
    }
  }
}

/** Gives `hear` each event of a run past the cursor `after`, across lost connections. Resolves to how it ended. */
export function followRun(sessionId, runId, after, signal, hear) {
  return patiently(async () => {
    const query = { run_id: runId, after };
    const response = await request("GET", `events/${encodeURIComponent(sessionId)}`, { query, signal });
    let ending = null;
    for await (const { name, cursor, value } of serverEvents(response)) {
      signal.throwIfAborted();
      if (name === "result") ending = { result: value };
      else if (name === "error") ending = value;
      else hear(value, (after = cursor ?? after));
    }
    if (!ending) throw new Away();
    return ending;
  });
}
