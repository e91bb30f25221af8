// One small uPlot chart for each metric. They are updated in place, so that the cursor and a zoom stay.

import { el } from "./dom.js";
import { duration, number } from "./format.js";
import { colour } from "./theme.js";

const HEIGHT = 150;
const charts = new Map();

export function drawCurves(view) {
  const { axis, points } = view?.curves ?? { points: {} };
  const wanted = new Map(Object.entries(points).filter(([, curve]) => curve.length > 1).sort(lossFirst));
  for (const [name, chart] of charts) {
    if (!wanted.has(name) || chart.axis !== axis) {
      chart.remove();
      charts.delete(name);
    }
  }
  for (const [place, [name, curve]] of [...wanted].entries()) {
    if (!charts.has(name)) charts.set(name, new Chart(name, axis));
    charts.get(name).card.style.order = place;
    charts.get(name).update(curve, axis === "step" ? view.restarts.map((restart) => restart.step) : []);
  }
}

export function recolourCurves() {
  for (const chart of charts.values()) chart.plot.redraw(false, true);
}

export function lossFirst([one], [other]) {
  return other.includes("loss") - one.includes("loss") || one.length - other.length || one.localeCompare(other);
}

class Chart {
  constructor(name, axis) {
    this.axis = axis;
    this.restarts = [];
    this.reading = el("span.muted");
    this.card = el("figure.card", el("figcaption", el("b", name), this.reading));
    const holder = this.card.appendChild(el("div.plot"));
    document.getElementById("curves").append(this.card);
    this.plot = new uPlot(this.options(holder.clientWidth), [[], []], holder);
    this.sizing = new ResizeObserver(() => this.plot.setSize({ width: holder.clientWidth, height: HEIGHT }));
    this.sizing.observe(holder);
  }

  update(curve, restarts) {
    const [xs] = this.plot.data;
    const isZoomed = xs.length > 0 && (this.plot.scales.x.min > xs[0] || this.plot.scales.x.max < xs.at(-1));
    this.restarts = restarts.filter((step) => step !== null);
    this.plot.setData([curve.map(([x]) => x), curve.map(([, y]) => y)], !isZoomed);
    this.read();
  }

  remove() {
    this.sizing.disconnect();
    this.plot.destroy();
    this.card.remove();
  }

  // The point under the cursor, or else the last.
  read() {
    const [xs, ys] = this.plot?.data ?? [[]];
    const index = this.plot?.cursor.idx ?? xs.length - 1;
    if (xs[index] === undefined) return;
    const where = this.axis === "step" ? `step ${number(xs[index], 12)}` : duration(xs[index]);
    this.reading.textContent = `${number(ys[index])} at ${where}`;
  }

  markRestarts({ ctx, bbox }) {
    ctx.save();
    ctx.strokeStyle = colour("up_for_retry-solid");
    ctx.lineWidth = 1.5 * devicePixelRatio;
    ctx.setLineDash([4 * devicePixelRatio]);
    ctx.beginPath();
    for (const x of this.restarts.map((step) => this.plot.valToPos(step, "x", true))) {
      if (x < bbox.left || x > bbox.left + bbox.width) continue;
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
    }
    ctx.stroke();
    ctx.restore();
  }

  options(width) {
    const line = () => colour("fg-info");
    const font = `11px ${getComputedStyle(document.body).fontFamily}`;
    const axis = { font, stroke: () => colour("fg-muted"), grid: { stroke: () => colour("border"), width: 1 } };
    const label = this.axis === "step" ? (x) => (Number.isInteger(x) ? number(x, 12) : "") : duration;
    return {
      width,
      height: HEIGHT,
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, sync: { key: "curves" } },
      scales: { x: { time: false } },
      series: [{}, { stroke: line, width: 1.5, points: { show: false } }],
      axes: [
        { ...axis, size: 24, space: 70, ticks: { show: false }, values: (_, xs) => xs.map(label) },
        { ...axis, size: 56, ticks: { show: false }, values: (_, ys) => ys.map((y) => number(y)) },
      ],
      hooks: { setCursor: [() => this.read()], draw: [(plot) => this.markRestarts(plot)] },
    };
  }
}
