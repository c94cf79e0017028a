// Markdown as DOM nodes. HTML stays text, an image becomes a link, and a link leads only to the web or to mail.

import { copyButton } from "./copy.js";
import { el } from "./dom.js";

const MAX_DEPTH = 12;
const MAX_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
// Every search for a closing mark is bounded, so that time grows only as the text does.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>(?!`)/,
    /(?<image>!?)\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"\n]{0,200}")?\)/,
    /(?<url>https?:\/\/[\w#-&+-;=?@~]{0,2000}[\w/=])/,
    /(?<stars>\*{1,3}|~~)(?<starred>[^\s*~](?:.{0,999}?[^\s*])??)\k<stars>(?!\*)/,
    /(?<!\w)(?<bars>_{1,3})(?<barred>[^\s_](?:.{0,999}?[^\s_])??)\k<bars>(?!\w)/,
  ].map((part) => part.source).join("|"),
  "g",
);

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

function link(target, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return label;
  return el("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, label);
}

function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    nodes.push(text.slice(end, match.index), span(match.groups, depth + 1));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, image, label, target, url, stars, starred, bars, barred }, depth) {
  if (escaped) return escaped;
  if (code) return el("code", {}, code);
  if (url) return link(url, url);
  if (target) return link(target, image ? `Image: ${label || target}` : inline(label || target, depth));
  const mark = stars ?? bars;
  const content = inline(starred ?? barred, depth);
  if (mark === "~~") return el("del", {}, content);
  return el(mark.length === 1 ? "em" : "strong", {}, mark.length === 3 ? el("em", {}, content) : content);
}

/** Each reader takes the lines and a place in them, and gives a node with the place after it, or nothing. */
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [el("p", {}, lines.join("\n"))];
  const nodes = [];
  for (let at = skip(lines, 0, isBlank); at < lines.length; at = skip(lines, at, isBlank)) {
    let found;
    for (const reader of [fenced, heading, rule, quote, list, table, paragraph]) found ??= reader(lines, at, depth);
    nodes.push(found[0]);
    at = found[1];
  }
  return nodes;
}

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function skip(lines, at, holds) {
  while (at < lines.length && holds(lines[at], at)) at++;
  return at;
}

function fenced(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const end = skip(lines, at + 1, (line) => !(line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim())));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length)).join("\n");
  const caption = el("figcaption", {}, el("span", {}, language), copyButton("Copy code", () => code));
  return [el("figure", {}, caption, el("pre", {}, el("code", {}, code))), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [el(`h${Math.min(marks.length + 1, 6)}`, {}, inline(text)), at + 1]; // the page has the h1
}

function rule(lines, at) {
  return RULE.test(lines[at]) ? [el("hr"), at + 1] : null;
}

function quote(lines, at, depth) {
  const end = skip(lines, at, (line) => QUOTE.test(line));
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at ? [el("blockquote", {}, blocks(inner, depth + 1)), end] : null;
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const isNumbered = (item) => item[2].length > 1;
  const node = isNumbered(first) ? el("ol", { start: parseInt(first[2], 10) }) : el("ul");
  for (let item = first; item && isNumbered(item) === isNumbered(first); item = ITEM.exec(lines[at] ?? "")) {
    const end = skip(lines, at + 1, (line) => isBlank(line) || indentOf(line) > item[1].length + 1);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    node.append(el("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [node, at];
}

function cells(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function startsTable(lines, at) {
  if (!(lines[at].includes("|") && lines[at + 1]?.includes("|"))) return false;
  const rules = cells(lines[at + 1]);
  return rules.length <= MAX_COLUMNS && rules.every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const sides = cells(lines[at + 1]).map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right"));
  const row = (tag, line) =>
    el("tr", {}, cells(line).map((cell, column) => el(tag, { className: sides[column] ?? "" }, inline(cell))));
  const end = skip(lines, at + 2, (line) => line.includes("|"));
  const body = el("tbody", {}, lines.slice(at + 2, end).map((line) => row("td", line)));
  return [el("div.table", {}, el("table", {}, el("thead", {}, row("th", lines[at])), body)), end];
}

function paragraph(lines, at) {
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  const end = skip(lines, at + 1, (line, place) => !(isBlank(line) || startsBlock(line) || startsTable(lines, place)));
  return [el("p", { dir: "auto" }, inline(lines.slice(at, end).join("\n"))), end];
}
