// Tasks, calls and actors: their tables, and the record of one.

const idOf = (work) => work.task_id ?? work.actor_id;
const isItem = (work) => Number.isInteger(work.item_index);
const taskName = (task) => task.name + (isItem(task) ? `, item ${count(task.item_index)}` : task.is_batch ? " (batch)" : "");
const nameOf = (work) => (work.task_id ? taskName(work) : [work.class_name, work.name].filter(Boolean).join(" "));
const stateCell = (work, data) => el(hasFailed(work) ? "span.bad" : "span", stateOf(work, data));
const tookS = (task, data) => task.duration_s ?? (task.state === "RUNNING" && task.started_at ? Math.max(0, data.snapshot.taken_at - task.started_at) : null);

// A click on it opens that record.
function opening(id, node) {
  node.dataset.record = id;
  return node;
}

const link = (id, ...words) => opening(id, el("button.link", words));
const workTable = (id, data, title, columns, works) => sortable(id, [
  [title, (work) => link(idOf(work), nameOf(work)), nameOf], ["state", (work) => stateCell(work, data), (work) => stateOf(work, data)], ...columns,
], works, (work, row) => opening(idOf(work), keyed(idOf(work), row)));
const started = ["started", (task) => clock(task.started_at), (task) => task.started_at];
const tasksIn = (found) => unique([...found.tasks, ...found.history, ...found.slowest, ...found.failures]);
const unique = (works) => [...new Map(works.map((work) => [idOf(work), work])).values()];

// Does here what the server does, for a report, and for when the server has gone.
function narrowed(snapshot, { state, name, id }) {
  const takes = (work) => (!id || [work.task_id, work.actor_id, work.job_id].includes(id))
    && (!state || (work.cancelled ? "CANCELLED" : work.state) === state || (state === "FAILED" && work.failed))
    && !(state === "FAILED" && work.is_batch)
    && (!name || [work.name, work.class_name].some((text) => text?.toLowerCase().includes(name.toLowerCase())));
  return { ...snapshot, ...Object.fromEntries(["tasks", "history", "slowest", "failures", "actors"].map((part) => [part, snapshot[part].filter(takes)])) };
}

function taskTable(data, found, isFiltered) {
  const all = tasksIn(found);
  const [running, others] = [all.filter((task) => task.state === "RUNNING"), all.filter((task) => task.state !== "RUNNING")];
  // Neither a long queue nor a long past hides the other.
  const waiting = others.filter((task) => !task.ended_at), ended = others.filter((task) => task.ended_at);
  const shown = [...running, ...waiting.slice(0, Math.max(MAX_ROWS / 4, MAX_ROWS - ended.length)), ...ended].slice(0, MAX_ROWS);
  const forgotten = found.totals.tasks_forgotten;
  const isCut = shown.length < all.length || found.cut.some((part) => ["tasks", "history", "failures"].includes(part));
  return [
    shown.length ? workTable("tasks", data, "name", [
      ["attempts", (task) => task.attempts || ""], ["pid", (task) => task.pid], started,
      ["took", (task) => duration(tookS(task, data)), (task) => tookS(task, data)],
      ["peak memory", (task) => size(task.peak_memory_bytes), (task) => task.peak_memory_bytes], ["last error", (task) => task.error],
    ], orders.tasks ? all : shown) : el("p.empty", isFiltered ? "No task or call matches." : "No task has been submitted yet."),
    isCut && el("p.dim", shown.length < MAX_ROWS && (report || data.has_ended) ? "The list is cut: only the last records were kept."
      : `The list is cut at ${count(shown.length)} rows. Narrow it by state or name.`),
    forgotten > 0 && el("p.dim", `The cluster has forgotten ${counted(forgotten, "older task")}. It keeps failures longest.`),
  ];
}

function memoryCell(actor, data) {
  const limit = actor.max_memory_bytes, points = data.memory[actor.actor_id];
  const use = actor.memory_bytes === null ? actor.peak_memory_bytes && `peak ${size(actor.peak_memory_bytes)}` : size(actor.memory_bytes);
  return [
    el(actor.memory_bytes > 0.9 * (limit ?? Infinity) ? "div.bad" : "div", [use, limit && `limit ${size(limit)}`].filter(Boolean).join(", ")),
    points?.length > 0 && lines([points], {
      width: 190, height: 26, from: data.store[0][0], to: data.snapshot.taken_at, floor: 0, limit, title: "Memory against its limit",
    }),
  ];
}

function actorTable(data, found, isFiltered) {
  if (!found.actors.length) return isFiltered ? "No actor matches." : "No actors.";
  const shown = found.actors.toSorted((a, b) => b.failed - a.failed).slice(0, MAX_ROWS);
  const isCut = found.cut.includes("actors") || shown.length < (isFiltered ? found.actors.length : data.actors_known);
  return [
    workTable("actors", data, "actor", [
      ["restarts", (actor) => actor.restarts || ""], ["pid", (actor) => actor.pid],
      ["memory", (actor) => memoryCell(actor, data), (actor) => actor.memory_bytes ?? actor.peak_memory_bytes],
      ["last call", (actor) => actor.last_call && `${actor.last_call.split(".").at(-1)} at ${clock(actor.last_call_at)}`, (actor) => actor.last_call_at],
      ["cause", (actor) => firstLine(actor.death_cause ?? actor.restart_cause)],
    ], orders.actors ? found.actors : shown),
    isCut && el("p.dim", `The list is cut at ${count(shown.length)} rows. Narrow it by state or name.`),
  ];
}

function recordView(id, found, data) {
  if (!found) return [el("h2", "Looking for the record")];
  const tasks = tasksIn(found);
  const work = tasks.find((task) => task.task_id === id) ?? found.actors.find((actor) => actor.actor_id === id);
  if (!work) return [el("h2", "No record"), el("p.dim", `Nothing is kept of ${id} any more.`)];
  const block = (title, text, kind = "pre") => text && [el("h3", title), el(kind, text.trimEnd())];
  const facts = {
    state: stateCell(work, data), id: el("span.id", id), actor: work.task_id && work.actor_id && link(work.actor_id, work.actor_id),
    item: isItem(work) && count(work.item_index), input: work.item, program: data.programs[work.job_id], attempts: work.attempts, restarts: work.restarts, pid: work.pid, node: work.node_id && el("span.id", work.node_id),
    needs: bundle(work.resources), submitted: clock(work.submitted_at), started: clock(work.started_at), ended: clock(work.ended_at),
    took: work.task_id && duration(tookS(work, data)), memory: size(work.memory_bytes), "peak memory": size(work.peak_memory_bytes),
    "memory limit": size(work.max_memory_bytes), "last call": work.last_call && `${work.last_call} at ${clock(work.last_call_at)}`,
  };
  const calls = work.task_id ? [] : tasks.toSorted((a, b) => hasFailed(b) - hasFailed(a)).slice(0, 20);
  return [
    el("h2", nameOf(work)),
    el("dl", Object.entries(facts).filter(([, value]) => value).map(([name, value]) => keyed(name, el("div", el("dt", name), el("dd", value))))),
    block(work.state !== "FAILED" ? "Error of an earlier attempt" : work.attempts ? "Error" : "It is not known to have started, and failed with",
      work.traceback ?? work.error, "pre.error"),
    block(work.failed ? "Cause of death" : "How it ended", work.death_cause, work.failed ? "pre.error" : "pre"),
    block("Cause of its last restart", work.restart_cause, "pre.error"),
    el("h3", "Output"), isItem(work) && el("p.dim", "An item's output is in the record of its batch."), work.is_output_cut && el("p.dim", "Earlier lines may have been dropped."),
    work.output.length ? el("pre.output", work.output.join("\n")) : !isItem(work) && el("p.empty", "None is kept."),
    calls.length > 0 && [el("h3", "Calls"), workTable("calls", data, "name", [started], calls)],
  ];
}

