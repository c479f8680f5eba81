const MAX_LINES = 200;
const isProgramEnd = (event) => event.kind === "exit" || event.kind === "failure";

const isLost = (job, hasEnded) => job.state === "LOST" || (hasEnded && job.state === "RUNNING");

function withDetails(text) {
  const [first, ...rest] = text.trimEnd().split("\n");
  return rest.length ? el("details", el("summary", first), el("pre", rest.join("\n"))) : first;
}

// One chart for each metric, since their sizes differ. A curve's name is "dataset-metric".
function curveCharts(job, width) {
  const byMetric = new Map();
  for (const [name, points] of Object.entries(job.curves)) {
    const metric = name.slice(name.indexOf("-") + 1);
    byMetric.set(metric, [...byMetric.get(metric) ?? [], [name, points]]);
  }
  return [...byMetric.values()].map((curves) => el("div.chart",
    legend(curves.map(([name, points], index) => [`${name} ${points.at(-1)?.[1]?.toPrecision(4) ?? "?"}`, colour(index)])),
    lines(curves.map(([, points]) => points), {
      width, height: 110, from: 0, to: job.rounds, marks: job.events, title: "A metric by round",
      labelX: (round) => `round ${round}`, labelY: (value) => value.toPrecision(3),
    })));
}

// Each view gives the content of the element with its name, or the words for when there is none.
const views = {
  totals({ snapshot: { totals, nodes, demand }, has_ended: hasEnded }) {
    const others = demand.filter((row) => row.kind !== "task").reduce((sum, row) => sum + row.count, 0);
    const failed = totals.tasks_failed - totals.tasks_cancelled, then = hasEnded ? " at the end" : "";
    return [
      ["node", "", nodes.filter((node) => node.state !== "DEAD").length],
      // The end of a program cancels its work, so a zero would say nothing of what it left.
      (!hasEnded || totals.tasks > 0) && ["task", ` running${then}`, totals.tasks_running],
      (!hasEnded || totals.tasks > 0) && ["task", ` waiting${then}`, totals.tasks - totals.tasks_running],
      ["task", " done", totals.tasks_finished],
      ["task", " failed", failed, failed > 0],
      totals.tasks_cancelled > 0 && ["task", " cancelled", totals.tasks_cancelled],
      ["actor", then, totals.actors],
      ["actor", " died", totals.actors_failed, totals.actors_failed > 0],
      ["group", then, totals.groups],
      others > 0 && ["other request", ` waiting${then}`, others],
    ].filter(Boolean).map(([noun, rest, value, isBad]) =>
      keyed(noun + rest, el("div", el(isBad ? "b.bad" : "b", count(value)), " ", el("span.dim", `${noun}${value === 1 ? "" : "s"}${rest}`))));
  },

  failures({ failures, snapshot: { actors, totals, training, events }, has_ended: hasEnded }) {
    const dead = actors.filter((actor) => actor.failed).slice(0, 10), restarted = actors.filter((actor) => actor.restarts && !actor.failed);
    const untold = totals.tasks_failed - totals.tasks_cancelled - failures.reduce((sum, group) => sum + group.count, 0);
    const told = (key, who, how, why) => keyed(key, el("div.row.failure", el("div", who, el("span.dim", ` ${how}`)), el("div.bad", why)));
    const row = (key, work, name, how, why) => opening(idOf(work), told(key, link(idOf(work), name), how, why));
    const losses = events.filter((event) => ["kill", "death"].includes(event.kind));
    const lastLoss = (actor) => losses.find((event) => event.subject_id === actor.actor_id)?.message;
    const ofWork = [
      dead.map((actor) => row(actor.actor_id, actor, nameOf(actor), `died at ${clock(actor.ended_at)}`, firstLine(actor.death_cause))),
      totals.actors_failed > dead.length && el("p.dim", `${counted(totals.actors_failed - dead.length, "more actor")} died. Choose the state "failed" below.`),
      restarted.slice(0, 10).map((actor) => row(actor.actor_id, actor, nameOf(actor), `was restarted ${counted(actor.restarts, "time")}`, firstLine(actor.restart_cause ?? lastLoss(actor)))),
      restarted.length > 10 && el("p.dim", "More actors were restarted. Sort the actors below by restarts."),
      training.filter((job) => job.state === "FAILED" || isLost(job, hasEnded)).map((job) => told(job.run_id, `Training with ${job.library}`,
        `${job.state === "FAILED" ? "failed" : "stopped with its program"} after ${counted(job.rounds_done, "round")}`, withDetails(job.reason))),
      failures.map(({ latest, count: times }) => row(`${latest.name} ${latest.error_type}`, latest, times > 1 ? latest.name : nameOf(latest),
        `${times > 1 ? `failed ${count(times)} times, last` : "failed"} at ${clock(latest.ended_at)}`, latest.error)),
      untold > 0 && el("p.dim", `The list is cut: it leaves out ${counted(untold, "failure")}.`),
    ].flat().filter(Boolean);
    const programs = events.filter((event) => event.kind === "failure").slice(0, 5)
      .map((event) => told(`${event.at}`, "A program", `failed at ${clock(event.at)}`, firstLine(event.message)));
    const all = [
      ...ofWork, ...programs,
      !programs.length && report?.outcome?.is_failure && told("outcome", "The program", "failed", firstLine(report.outcome.error ?? report.outcome.text)),
      !ofWork.length && losses.length > 0 && told("losses", "Processes", `were lost ${counted(losses.length, "time")}, last at ${clock(losses[0].at)}`, firstLine(losses[0].message)),
    ].filter(Boolean);
    return all.length ? all : "Nothing has failed.";
  },

  profiles: ({ snapshot: { profiles }, verdicts, programs }) => profiles.map(({ job_id: job, costs }) => {
    const column = (show) => (title, field) => [title, (row) => show(row[field]), (row) => row[field]];
    const [time, bytes] = [column(duration), column(size)], queuedS = (row) => row.queued_s / (row.calls || 1);
    return keyed(job, el("div",
      el("p", el("b", verdicts[job].sentence)), el("p.dim", profiles.length > 1 && `${programs[job] ?? "An earlier program"}: `, verdicts[job].busy),
      sortable("costs", [
        ["function", (row) => row.name], column(count)("calls", "calls"), ["queued, each", (row) => duration(queuedS(row)), queuedS],
        time("running", "run_s"), time("CPU", "cpu_s"), time("slowest call", "slowest_s"),
        bytes("bytes in", "argument_bytes"), time("pickle in caller", "pickle_arguments_s"), time("unpickle in worker", "unpickle_arguments_s"),
        bytes("bytes out", "result_bytes"), time("pickle in worker", "pickle_results_s"), time("unpickle in caller", "unpickle_results_s"),
        column((value) => size(value || null))("peak memory", "peak_memory_bytes"),
      ], Object.values(costs).toSorted((a, b) => b.run_s - a.run_s), (row, node) => keyed(row.name, node))));
  }),

  maps: ({ snapshot: { maps }, has_ended: hasEnded }) => {
    const state = (map) => (hasEnded && map.state === "RUNNING" ? "stopped" : map.state.toLowerCase());
    const done = (map) => count(map.done) + (map.total === null ? "" : ` of ${count(map.total)}`);
    return sortable("maps", [
      ["name", (map) => map.name],
      ["items done", (map) => (map.total ? meter(done(map), (map.done + map.failed) / map.total) : done(map)), (map) => map.done],
      ["state", state], ["kind", (map) => map.kind + (map.count > 1 ? `, ${count(map.count)} times` : "")],
      ...["reused", "retried"].map((part) => [part, (map) => count(map[part]), (map) => map[part]]),
      ["failed", (map) => el(map.failed ? "span.bad" : "span", count(map.failed)), (map) => map.failed],
      ["rate", (map) => rate(map.per_s), (map) => map.per_s],
      ["time left", (map) => !hasEnded && duration(map.left_s), (map) => map.left_s],
    ], maps, (map, row) => keyed(map.map_id, row));
  },

  why: ({ why, why_at: at, has_ended: hasEnded }) => (why.length
    ? [hasEnded && el("p.dim", `At ${clock(at)}, the last look before the end:`), why.map((text) => el("p", text))] : "Nothing waits."),

  nodes: ({ snapshot: { nodes }, has_ended: hasEnded }) => [nodes
    .toSorted((a, b) => (a.state === "DEAD") - (b.state === "DEAD"))
    .slice(0, 100)
    .map((node) => keyed(node.node_id, el("div.row",
      el("div",
        el(node.state === "DEAD" ? "b.bad" : "b", node.is_head ? "head" : node.node_type ?? node.host),
        hasEnded && node.state !== "DEAD" ? " ended with the cluster" : ` ${node.state.toLowerCase()}, ${counted(node.workers, "worker")}`,
        el("div", shortId(node.node_id)), el("div.dim", node.reason)),
      el("div", node.state === "ALIVE" && Object.entries(node.total)
        .filter(([name]) => !name.startsWith("node:") && !name.endsWith("memory"))
        .map(([name, total]) => [name, total - (node.available[name] ?? 0), total])
        .concat([["store memory", node.store.used_bytes, node.store.capacity_bytes]])
        .map(([name, used, total]) => meter(`${name} ${amount(name, used)} of ${amount(name, total)}`, used / total)))))),
  nodes.length > 100 && el("p.dim", `${count(nodes.length - 100)} more: see \`tidegate list nodes\`.`)],

  store({ store, snapshot }, width) {
    const [, used, spilled] = store.at(-1);
    const room = snapshot.nodes.reduce((sum, n) => sum + (n.state === "DEAD" ? 0 : n.store.capacity_bytes), 0);
    if (!store.some(([, a, b]) => a || b)) return `The stores are empty, and have room for ${size(room)}.`;
    return [
      legend([[`in memory: ${size(used)} of ${size(room)}`, colour(0)], [`spilled: ${size(spilled)}`, colour(1)]]),
      lines([store.map(([at, a]) => [at, a]), store.map(([at, , b]) => [at, b])], {
        width, height: 150, from: store[0][0], to: snapshot.taken_at, floor: 0, labelX: clock, labelY: size, title: "Store and spill over time",
      }),
    ];
  },

  training: ({ snapshot: { training }, has_ended: hasEnded }, width) => (training.length ? training.map((job) => {
    const lost = isLost(job, hasEnded);
    return keyed(job.run_id, el("div",
      el("p", el("b", job.library), " ", el(lost || job.state === "FAILED" ? "span.bad" : "span", lost ? "stopped with its program" : job.state.toLowerCase()),
        `: round ${job.rounds_done} of ${job.rounds}, on ${counted(job.workers, "worker")}`),
      Object.keys(job.curves).length ? curveCharts(job, width) : el("p.dim", "No curves yet. They show for the datasets in evals."),
      job.events.map(([round, text]) => el("p.dim", `Round ${round}: ${text}`))));
  }) : "No training jobs."),

  // The spans cover the whole run. The slowest tasks, and those that run, are drawn over them.
  timeline(data, width) {
    const { timeline, slowest, tasks } = data.snapshot, alone = new Set(timeline.map((span) => span.task_id));
    const apart = [...slowest.filter((task) => !alone.has(task.task_id)), ...tasks].filter((task) => task.started_at && tookS(task, data) !== null);
    const all = [...timeline, ...apart.map((task) => ({ ...task, failed: hasFailed(task), ended_at: task.started_at + tookS(task, data), count: 1, is_apart: true }))];
    if (!all.length) return "No task has run yet.";
    const longest = new Set(all.toSorted((a, b) => (b.ended_at - b.started_at) - (a.ended_at - a.started_at)).map((span) => span.name).filter(Boolean));
    const names = [...longest].slice(0, COLOURS).sort(); // Each has a colour of its own, and the others share grey.
    const paint = (name) => (names.includes(name) ? colour(names.indexOf(name)) : "var(--dim)");
    const spans = all.map((span) => ({
      id: span.task_id, lane: span.pid ? `pid ${span.pid}` : "several", start: span.started_at, end: span.ended_at,
      paint: span.failed ? "var(--bad)" : paint(span.name), kind: span.count > 1 ? "many" : span.is_apart ? "slow" : "one",
      title: `${span.name || "several names"}: ${span.count > 1 ? `${count(span.count)} tasks in ` : ""}${duration(span.ended_at - span.started_at)}${span.failed ? ", failed" : ""}`,
    }));
    const failed = all.some((span) => span.failed) ? [["failed", "var(--bad)"]] : [];
    const others = longest.size > names.length ? [["others", paint("")]] : [];
    return [legend([...names.map((name) => [name, paint(name)]), ...others, ...failed]), lanes(spans, width, clock)];
  },

  events: ({ snapshot: { events, cut } }) => (events.length ? [events.slice(0, MAX_ROWS).map((event) =>
    keyed(`${event.at} ${event.subject_id}`, el("div.row.timed", el("span.dim", clock(event.at)),
      el("span", el(["scaling", "exit"].includes(event.kind) ? "b" : "b.bad", event.kind), " ", withDetails(event.message), " ",
        event.subject_id && !isProgramEnd(event) && link(event.subject_id, "record"))))),
  (cut.includes("events") || events.length > MAX_ROWS) && el("p.dim", "The list is cut: older events are left out.")] : "No kills, deaths, warnings or scaling so far."),

  groups: ({ snapshot: { groups, totals } }) => (groups.length ? [groups.slice(0, 50).map((group) =>
    keyed(group.group_id, el("div.row",
      el("div", el("b", group.name || "unnamed"), ` ${group.state.toLowerCase()}`, el("div", shortId(group.group_id))),
      el("div.dim", `${group.strategy}: `, group.bundles.slice(0, 4).map(bundle).join(" | "), group.bundles.length > 4 && ` and ${group.bundles.length - 4} more`)))),
  totals.groups > 50 && el("p.dim", `${count(totals.groups - 50)} more: see \`tidegate list groups\`.`)] : "No placement groups."),

  logs({ snapshot: { logs } }) {
    if (!logs.length) return "Workers have printed nothing.";
    const shown = logs.slice(0, MAX_LINES).reverse(), before = shown[0].number - 1;
    return [before > 0 && keyed("cut", el("p.dim", `The list is cut: it leaves out ${counted(before, "earlier line")}.`)), shown.map((line) => {
      const source = `${line.label} pid=${line.pid}`.trim(), id = line.task_id ?? line.actor_id;
      return keyed(line.number, el("p", el("span.dim", `${clock(line.at)} `, id ? link(id, source) : source, " "), line.text.slice(0, 500)));
    })];
  },

  clients: ({ snapshot: { clients } }) => (clients.length ? clients.map((client) =>
    keyed(client.job_id, el("div.row", el("div", el("b", client.name || "a program"), ` pid ${client.pid}`),
      el("div.dim", `${counted(client.actors, "actor")}, since ${clock(client.started_at)}`)))) : "No program is connected."),
};

// How the last program has ended, once none runs.
function ending({ snapshot, has_ended: hasEnded }, outcome) {
  const last = snapshot && (hasEnded || !snapshot.clients.length) && snapshot.events.find(isProgramEnd);
  const end = !outcome?.error && !(outcome && last?.kind === "exit") && last;
  return [
    outcome && el(outcome.is_failure ? "p.bad" : "p", outcome.text),
    outcome?.error && el("div.bad", withDetails(`It has failed: ${outcome.error}`)),
    end && keyed(end.at, el(end.kind === "failure" ? "div.bad" : "div", withDetails(end.message))),
    hasEnded && el("p.dim", `This is how the cluster stood at the end, at ${clock(snapshot.taken_at)}.`),
  ].filter(Boolean);
}

