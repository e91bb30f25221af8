// Building elements. Text only ever enters the page through `append`, so a script's output is never markup.

export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

export function set(element, properties) {
  return Object.assign(element, properties);
}

// Leaves a part alone unless it has changed, so that a reader's selection and scrolling survive a refresh.
export function show(id, content) {
  const slot = document.getElementById(id);
  if (!content) slot.replaceChildren();
  else if (!slot.firstChild?.isEqualNode(content)) slot.replaceChildren(content);
}

export function table(headings, rows) {
  const head = el("thead", el("tr", headings.map((heading) => el("th", heading))));
  return el("div.scroll", el("table", head, el("tbody", rows)));
}

export function row(cells) {
  return el("tr", cells.map((cell) => el("td", cell ?? "–")));
}

// Airflow's own palettes, by the state of a job or a node.
const PALETTES = {
  queued: "queued",
  starting: "deferred",
  preparing: "deferred",
  running: "running",
  up: "running",
  stopping: "up_for_retry",
  unreachable: "upstream_failed",
  succeeded: "success",
  failed: "failed",
  vanished: "failed",
};

export function coloured(element, state) {
  element.dataset.palette = PALETTES[state] ?? "queued";
  return element;
}

export function badge(state) {
  return coloured(el("span.badge", state), state);
}
