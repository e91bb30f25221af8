// Ask for the task's view again and again, and draw it.

import { drawCurves, recolourCurves } from "./charts.js";
import { el, show } from "./dom.js";
import { words } from "./format.js";
import * as sections from "./sections.js";
import { followTheme } from "./theme.js";

const BUSY_PAUSE = 2000;
const IDLE_PAUSE = 15000; // a task that has ended can still be cleared
const JOB_ENDS = ["succeeded", "failed", "cancelled"];
const TASK_ENDS = ["success", "failed", "skipped", "upstream_failed", "removed"];

// A run's id holds a "+", which not every version of Airflow escapes.
const query = Object.fromEntries(new URLSearchParams(location.search.replaceAll("+", "%2B")));
const task = { ...query, map_index: Number.parseInt(query.map_index ?? "") >= 0 ? Number(query.map_index) : -1 };
let runs = [];
let runsAsOf = null;

async function ask(what) {
  const { dag_id, ...rest } = task;
  const response = await fetch(`dags/${encodeURIComponent(dag_id)}/${what}?${new URLSearchParams(rest)}`);
  if (response.ok) return response.json();
  const reasons = {
    401: "You are logged out. Reload the page to log in.",
    403: "You may not read this DAG's task instances and XComs.",
    404: "There is no such task instance.",
  };
  throw new Error(reasons[response.status] ?? `Airflow answered ${response.status}. Trying again.`);
}

// Nothing is stored while a job is quiet, so its clocks are moved on here.
function upToDate({ view, task: { state, try_number }, now }) {
  const hasEnded = JOB_ENDS.includes(view.state);
  const isWatched = view.is_followed && view.try_number === try_number && state && !TASK_ENDS.includes(state);
  const isLive = Boolean(isWatched && !hasEnded && state !== "up_for_retry");
  const since = isLive ? Math.max(now - view.at, 0) : 0;
  const clock = view.state === "running" ? "training" : view.state;
  const lastChange = view.phases.at(-1)?.[0];
  return {
    ...view,
    hasEnded,
    isLive,
    end: hasEnded ? lastChange : Math.max(view.at + since, lastChange),
    seconds: { ...view.seconds, [clock]: (view.seconds[clock] ?? 0) + since },
    gpu_hours: view.gpu_hours + (view.state === "queued" ? 0 : (since * view.gpus) / 3600),
  };
}

function remark(job, { state, try_number }) {
  if (!job) return "Nothing to show: this is not a Zernel training task, or it has not started.";
  if (!job.is_followed && !job.hasEnded) {
    return "The task did not wait for its job (wait_for_completion=False). This is the job as it was submitted.";
  }
  if (job.try_number !== try_number || !state) return `This is try ${job.try_number}. The next has no job yet.`;
  if (!job.isLive && !job.hasEnded) return `The task is ${words(state)}. This is the job as it was last seen.`;
  return null;
}

function notice(text) {
  show("notice", text && el("p.card.muted", text));
}

async function refresh() {
  const answer = await ask("view");
  const job = answer.view && upToDate(answer);
  notice(remark(job, answer.task));
  for (const part of ["diagnosis", "heading", "figures", "timeline", "nodes"]) show(part, job && sections[part](job));
  drawCurves(job);
  const asOf = `${job?.state} ${job?.try_number} ${job?.restart_count}`;
  if (asOf !== runsAsOf) [runs, runsAsOf] = [await ask("runs"), asOf];
  show("runs", sections.runs(runs.map((run) => (run.run_id === task.run_id ? { ...run, ...job } : run)), task));
  return TASK_ENDS.includes(answer.task.state) && (!job || job.hasEnded) ? IDLE_PAUSE : BUSY_PAUSE;
}

async function poll() {
  let pause = BUSY_PAUSE;
  try {
    if (!document.hidden) pause = await refresh();
  } catch (error) {
    notice(error.message);
  }
  setTimeout(poll, pause);
}

followTheme(recolourCurves);
poll();
