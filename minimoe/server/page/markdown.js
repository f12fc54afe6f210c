// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes: HTML in it is shown, not run.

const FENCE = /^( *)(`{3,}|~{3,}) *([^`\s]*)[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const DEEPEST = 12;  // lists and quotes within each other
// A span has a longest length, so that marks which never close cost no more than their number.
const SPAN = new RegExp([
  /\\(?<escaped>[\\`*_~|#[\]])/,
  /(?<ticks>`{1,3})(?<code>[^`][^]{0,500}?)\k<ticks>/,
  /\*\*(?<strong>[^\s*](?:[^]{0,500}?\S)??\*?|\*[^\s*][^]{0,500}?)\*\*/,
  /(?<![\p{L}\p{N}*])\*(?<em>[^\s*](?:(?:[^*]|\*\*){0,500}?[^\s*])?)\*/u,
  /(?<![\p{L}\p{N}_])_(?<underscored>[^\s_](?:[^_]{0,500}[^\s_])?)_(?![\p{L}\p{N}_])/u,
  /~~(?<del>\S[^]{0,500}?)~~/,
  /!?\[(?<label>[^[\]]{1,500})\]\((?<href>https?:\/\/(?:[^\s()]|\([^\s()]*\)){1,2000})\)/,
].map((part) => part.source).join("|"), "gu");

function element(tag, attributes, children = []) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (value) node.setAttribute(name, value);
  for (const child of children) if (child) node.append(child);
  return node;
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, match.index), span(match.groups));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span({ escaped, code, strong, em, underscored, del, label, href }) {
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  if (href) return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, spans(label));
  return element(strong ? "strong" : del ? "del" : "em", {}, spans(strong ?? del ?? em ?? underscored));
}

const indentOf = (line) => line.length - line.trimStart().length;
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));
const startsTable = (lines, at) => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");

/** The first line from `start` on that `belongs` refuses. */
function endOf(lines, start, belongs) {
  while (start < lines.length && belongs(lines[start], start)) start++;
  return start;
}

// Each kind of block looks at the line `at`. If it begins there, it returns its end and a way to build it.

function codeBlock(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return null;
  const closes = (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim()) && indentOf(line) < indent.length + 4;
  const end = endOf(lines, at + 1, (line) => !closes(line));
  return [end + 1, () => {
    const code = lines.slice(at + 1, end).map((line) => unindent(line, indent.length)).join("\n");
    const copy = element("button", { class: "copy", type: "button" }, ["Copy"]);
    return element("figure", { dir: "ltr" }, [
      element("figcaption", {}, [element("span", {}, [language]), copy]),
      element("pre", { tabindex: "0" }, [element("code", {}, [code])]),
    ]);
  }];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  return marks && [at + 1, () => element(`h${Math.min(marks.length + 1, 4)}`, { dir: "auto" }, spans(text))];
}

function rule(lines, at) {
  return RULE.test(lines[at]) && [at + 1, () => element("hr", {})];
}

function quote(lines, at, depth) {
  if (depth > DEEPEST || !QUOTE.test(lines[at])) return null;
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return [end, () => container("blockquote", lines.slice(at, end).map((line) => line.replace(QUOTE, "")), depth)];
}

function list(lines, at, depth) {
  const [marker, indent, number] = ITEM.exec(lines[at]) ?? [];
  if (depth > DEEPEST || !marker) return null;
  const inside = (line) => !line.trim() || indentOf(line) > indent.length + 1;
  const sibling = (line) => ITEM.test(line) && !RULE.test(line) && !ITEM.exec(line)[2] === !number;
  const end = endOf(lines, at + 1, (line) => inside(line) || sibling(line));
  return [end, () => {
    const items = [];
    for (let start = at, next; start < end; start = next) {
      next = endOf(lines, start + 1, inside);
      const width = ITEM.exec(lines[start])[0].length;
      const rest = lines.slice(start + 1, next).map((line) => unindent(line, width));
      items.push(container("li", [lines[start].slice(width), ...rest], depth));
    }
    return element(number ? "ol" : "ul", { dir: "auto", start: number }, items);
  }];
}

function table(lines, at) {
  if (!startsTable(lines, at)) return null;
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  return [end, () => {
    const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());
    const aligns = cells(lines[at + 1]).map((cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"));
    const row = (tag, line) => element("tr", {}, cells(line).map((cell, i) => element(tag, { align: aligns[i] }, spans(cell))));
    const rows = [row("th", lines[at]), ...lines.slice(at + 2, end).map((line) => row("td", line))];
    return element("div", { class: "table", dir: "auto" }, [element("table", {}, rows)]);
  }];
}

function paragraph(lines, at, depth) {
  const interrupts = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((start) => start.test(line));
  const end = endOf(lines, at + 1, (line, i) => line.trim() && !interrupts(line) && !startsTable(lines, i));
  // An element takes its direction from its first text, and skips the children that have their own.
  return [end, () => element("p", { dir: depth ? "" : "auto" }, spans(lines.slice(at, end).join("\n")))];
}

function* blocks(lines, depth) {
  for (let at = 0; (at = endOf(lines, at, (line) => !line.trim())) < lines.length; ) {
    const kinds = [codeBlock, heading, rule, quote, list, table, paragraph];
    const [end, build] = kinds.reduce((found, kind) => found || kind(lines, at, depth), null);
    yield { source: lines.slice(at, end).join("\n"), build };
    at = end;
  }
}

function container(tag, lines, depth) {
  const children = Array.from(blocks(lines, depth + 1), (block) => block.build());
  return element(tag, { dir: tag === "li" ? "" : "auto" }, children);
}

/** Makes a text node say `text`, and touches only what differs, so that a selection in it survives. */
export function setText(node, text) {
  let same = text.startsWith(node.data) ? node.length : 0;
  while (same < node.length && node.data[same] === text[same]) same++;
  if (node.data !== text) node.replaceData(same, node.length - same, text.slice(same));
}

/** Makes `old` equal to `fresh`, and keeps every node that it can. Returns the node that now stands there. */
function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE && fresh.nodeType === Node.TEXT_NODE) {
    setText(old, fresh.data);
  } else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
    return fresh;
  } else if (!old.matches("button")) {  // it may be saying "Copied"
    const olds = [...old.childNodes];
    const children = [...fresh.childNodes];
    children.forEach((child, i) => (olds[i] ? morph(olds[i], child) : old.append(child)));
    olds.slice(children.length).forEach((child) => child.remove());
  }
  return old;
}

const sources = new WeakMap();  // of the blocks on the page

/** Shows `text` in `root`. As an answer grows, only its last block is built again. */
export function render(root, text) {
  let count = 0;
  for (const { source, build } of blocks(text.split(/\r?\n/), 0)) {
    const old = root.children[count++];
    if (sources.get(old) !== source) sources.set(old ? morph(old, build()) : root.appendChild(build()), source);
  }
  while (root.children.length > count) root.lastChild.remove();
}
