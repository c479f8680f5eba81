const MAX_LINES = 200;
const isProgramEnd = (event) => event.kind === "exit" || event.kind === "failure";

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
      ["task", ` running${then}`, totals.tasks_running],
      ["task", ` waiting${then}`, totals.tasks - totals.tasks_running],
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

  failures({ failures, snapshot: { actors, totals } }) {
    const dead = actors.filter((actor) => actor.failed).slice(0, 10);
    const untold = totals.tasks_failed - totals.tasks_cancelled - failures.reduce((sum, group) => sum + group.count, 0);
    if (!dead.length && !failures.length && !(untold > 0)) return "Nothing has failed.";
    const row = (key, work, how, why) => opening(idOf(work), keyed(key, el("div.row.failure",
      el("div", link(idOf(work), nameOf(work)), el("span.dim", ` ${how} at ${clock(work.ended_at)}`)), el("div.bad", why))));
    return [
      dead.map((actor) => row(actor.actor_id, actor, "died", firstLine(actor.death_cause))),
      totals.actors_failed > dead.length && el("p.dim", `${counted(totals.actors_failed - dead.length, "more actor")} died. Choose the state "failed" below.`),
      failures.map(({ latest, count: times }) => row(`${latest.name} ${latest.error_type}`, latest, times > 1 ? `failed ${count(times)} times, last` : "failed", latest.error)),
      untold > 0 && el("p.dim", `The list is cut: it leaves out ${counted(untold, "failure")}.`),
    ];
  },

  why: ({ why }) => (why.length ? why.map((text) => el("p", text)) : "Nothing waits."),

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
    const isLost = job.state === "LOST" || (hasEnded && job.state === "RUNNING");
    return keyed(job.run_id, el("div",
      el("p", el("b", job.library), " ", el(isLost || job.state === "FAILED" ? "span.bad" : "span", isLost ? "stopped with its program" : job.state.toLowerCase()),
        `: round ${job.rounds_done} of ${job.rounds}, on ${counted(job.workers, "worker")}`),
      Object.keys(job.curves).length ? curveCharts(job, width) : el("p.dim", "No curves yet. They show for the datasets in evals."),
      job.events.map(([round, text]) => el("p.dim", `Round ${round}: ${text}`))));
  }) : "No training jobs."),

  timeline(data, width) {
    const tasks = [...data.snapshot.tasks, ...data.snapshot.history].filter((task) => task.started_at && tookS(task, data) !== null);
    if (!tasks.length) return "No task has run yet.";
    const names = [...new Set(tasks.map((task) => task.name))].sort();
    const paint = (name) => colour(names.indexOf(name));
    const spans = tasks.map((task) => ({
      id: task.task_id, lane: `pid ${task.pid}`, start: task.started_at, end: task.started_at + tookS(task, data),
      paint: hasFailed(task) ? "var(--bad)" : paint(task.name), title: `${task.name}: ${stateOf(task, data)}, ${duration(tookS(task, data))}`,
    }));
    const failed = tasks.some(hasFailed) ? [["failed", "var(--bad)"]] : [];
    return [legend([...names.slice(0, 12).map((name) => [name, paint(name)]), ...failed]), lanes(spans, width, clock)];
  },

  events: ({ snapshot: { events, cut } }) => (events.length ? [events.slice(0, MAX_ROWS).map((event) =>
    keyed(`${event.at} ${event.subject_id}`, el("div.row.timed", el("span.dim", clock(event.at)),
      el("span", el(["scaling", "exit"].includes(event.kind) ? "b" : "b.bad", event.kind), " ", firstLine(event.message), " ",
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
  const end = snapshot && (hasEnded || !snapshot.clients.length) && snapshot.events.find(isProgramEnd);
  return [
    outcome && el(outcome[1] ? "p.bad" : "p", outcome[0]),
    end && keyed(end.at, el(end.kind === "failure" ? "div.bad" : "div", withDetails(end.message))),
    hasEnded && el("p.dim", `The cluster ended at ${clock(snapshot.taken_at)}. This is how it stood then.`),
  ].filter(Boolean);
}

