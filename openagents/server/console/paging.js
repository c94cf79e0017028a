// A list of sessions that holds, and asks for, one page at a time.

import { get } from "./api.js";
import { button, fill } from "./dom.js";

const PAGE_ROWS = 30;

export class Pages {
  rows = [];
  hasOlder = false;
  #starts = [];
  #query = {};
  #asked = 0;

  constructor(path, pager, draw) {
    Object.assign(this, { path, pager, draw });
    this.newer = button("Newer", () => this.#turnTo(this.#starts.slice(0, -1)));
    this.older = button("Older", () => {
      const { updated, session_id } = this.rows.at(-1);
      return this.#turnTo([...this.#starts, `${updated}:${session_id}`]);
    });
    fill(pager, this.newer, this.older).hidden = true;
  }

  get isFirst() {
    return !this.#starts.length;
  }

  filter(query) {
    this.#query = query;
    return this.#turnTo([]);
  }

  async #turnTo(starts) {
    this.#starts = starts;
    await this.refresh();
    this.pager.previousElementSibling.firstElementChild?.scrollIntoView({ block: "nearest" });
  }

  async refresh() {
    const asked = ++this.#asked;
    // One row more than is shown says whether there is another page.
    const rows = await get(this.path, { ...this.#query, limit: PAGE_ROWS + 1, before: this.#starts.at(-1) });
    if (asked !== this.#asked) return;
    if (!rows.length && !this.isFirst) return this.#turnTo(this.#starts.slice(0, -1));
    this.rows = rows.slice(0, PAGE_ROWS);
    this.hasOlder = rows.length > PAGE_ROWS;
    this.newer.disabled = this.isFirst;
    this.older.disabled = !this.hasOlder;
    this.pager.hidden = this.isFirst && !this.hasOlder;
    this.draw(this);
  }
}
