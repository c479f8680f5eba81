"use strict";
// Text only ever enters the page as text nodes, so names and output cannot become markup.

const MAX_ROWS = 200;
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const spelled = (c) => {
  const code = c.charCodeAt(0);
  return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
};

function filled(node, children) {
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child || child === 0) node.append(String(child).replace(CONTROLS, spelled));
  }
  return node;
}

function el(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return filled(node, children);
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return filled(node, children);
}

const byId = (id) => document.getElementById(id);

// `patch` follows a node with a key as others come and go around it.
function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// Makes the children of `shown` like those of `fresh`. What has not changed is left alone, so the
// selection, the focus and the place scrolled to all stay.
function patch(shown, fresh) {
  const keyOf = (node) => node.dataset?.key;
  const wanted = [...fresh.childNodes], keys = new Set(wanted.map(keyOf)), kept = new Map();
  for (const node of [...shown.childNodes].filter(keyOf)) {
    if (keys.has(keyOf(node))) kept.set(keyOf(node), node);
    else node.remove();
  }
  let next = shown.firstChild;
  for (const node of wanted) {
    const match = keyOf(node) ? kept.get(keyOf(node)) : next && !keyOf(next) && next.nodeName === node.nodeName && next;
    kept.delete(keyOf(node));
    if (match && match === next) next = next.nextSibling;
    else shown.insertBefore(match || node, next);
    if (match && !match.isEqualNode(node)) update(match, node);
  }
  while (next) {
    const gone = next;
    next = next.nextSibling;
    gone.remove();
  }
}

function update(shown, fresh) {
  if (shown instanceof Text) {
    shown.data = fresh.data;
    return;
  }
  for (const name of shown.getAttributeNames()) if (!fresh.hasAttribute(name) && name !== "open") shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") shown.style.cssText = value; // The page's policy refuses the attribute.
    else if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  patch(shown, fresh);
}

function draw(id, content) {
  patch(byId(id), el("div", typeof content === "string" ? el("p.empty", content) : content));
}

function table(heads, rows) {
  return el("table", el("thead", el("tr", heads.map((head) => el("th", head)))), el("tbody", rows));
}

const orders = {}; // By table: the title of the column that it is sorted by, and 1 or -1.

// A column is a title, the cell of a row, and what to sort by if that is not the cell.
function sorted(id, columns, rows) {
  const [title, sign] = orders[id] ?? [], column = columns.find((each) => each[0] === title);
  if (!column) return rows;
  const by = column[2] ?? column[1], isEmpty = (value) => !value && value !== 0;
  const compare = (a, b) => isEmpty(a) - isEmpty(b) || (isEmpty(a) ? 0 : sign * (typeof a === "string" ? a.localeCompare(b) : a - b));
  return rows.toSorted((a, b) => compare(by(a), by(b)));
}

// A click on a title sorts by it: from the largest, then from the smallest, then as at first.
function sortable(id, columns, rows, finish) {
  const made = table([], sorted(id, columns, rows).slice(0, MAX_ROWS).map((row) => finish(row, el("tr", columns.map(([, cell]) => el("td", cell(row)))))));
  for (const [title] of columns) {
    const head = made.tHead.rows[0].appendChild(el("th", el("button.link", title)));
    Object.assign(head.dataset, { table: id, column: title });
    if (orders[id]?.[0] === title) head.setAttribute("aria-sort", orders[id][1] > 0 ? "ascending" : "descending");
  }
  return made;
}

function sortBy({ table: id, column }) {
  const sign = orders[id]?.[0] === column ? orders[id][1] : 0;
  orders[id] = sign > 0 ? null : [column, sign ? 1 : -1];
}

