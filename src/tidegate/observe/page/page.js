const token = new URLSearchParams(location.search).get("token");
const byId = (id) => document.getElementById(id);
const count = (number) => (number ?? 0).toLocaleString("en");
const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
const shortId = (id) => el("span.id.dim", id.length > 32 ? id.slice(0, 16) : id);
const more = (total, shown, what) => total > shown && el("p.dim", `${count(total - shown)} more: see \`tidegate list ${what}\`.`);

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const amount = (name, value) => (name.endsWith("memory") ? size(value) : +value.toFixed(4));
const bundle = (amounts) => Object.entries(amounts).map(([name, value]) => `${amount(name, value)} ${name}`).join(", ");

// Each view gives the content of the element with its name, or the words for when there is none.
const views = {
  totals: ({ snapshot: { totals, nodes, demand } }) => [
    ["nodes", nodes.filter((node) => node.state !== "DEAD").length],
    ["live tasks", totals.tasks],
    ["waiting", demand.reduce((sum, row) => sum + row.count, 0)],
    ["tasks done", totals.tasks_finished],
    ["tasks failed", totals.tasks_failed],
    ["actors", totals.actors],
    ["groups", totals.groups],
  ].map(([name, value]) => el("div", el("b", count(value)), el("span.dim", name))),

  why: ({ why }) => (why.length ? why.map((text) => el("p", text)) : "Nothing waits."),

  nodes: ({ snapshot: { nodes } }) => nodes
    .toSorted((a, b) => (a.state === "DEAD") - (b.state === "DEAD"))
    .slice(0, 100)
    .map((node) => el("div.row",
      el("div",
        el(node.state === "DEAD" ? "b.bad" : "b", node.is_head ? "head" : node.node_type ?? node.host),
        ` ${node.state.toLowerCase()}, ${node.workers} workers`, el("div", shortId(node.node_id)), el("div.dim", node.reason)),
      el("div", node.state === "ALIVE" && Object.entries(node.total)
        .filter(([name]) => !name.startsWith("node:") && !name.endsWith("memory"))
        .map(([name, total]) => [name, total - (node.available[name] ?? 0), total])
        .concat([["store memory", node.store.used_bytes, node.store.capacity_bytes]])
        .map(([name, used, total]) => meter(`${name} ${amount(name, used)} of ${amount(name, total)}`, used / total))))),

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

  actors({ snapshot, memory, store }, width) {
    if (!snapshot.actors.length) return "No actors.";
    return [snapshot.actors.map((actor) => {
      const limit = actor.max_memory_bytes, points = memory[actor.actor_id];
      const use = actor.memory_bytes === null ? actor.state.toLowerCase().replace("_", " ") : size(actor.memory_bytes);
      return el("div.row",
        el("div", el("b", actor.class_name), actor.name && ` ${actor.name}`,
          el(actor.state === "DEAD" || actor.memory_bytes > 0.9 * (limit ?? Infinity) ? "div.bad" : "div.dim",
            use, limit && `, limit ${size(limit)}`, actor.restarts > 0 && `, restarts: ${actor.restarts}`)),
        points.length ? lines([points], {
          width: width / 2 - 8, height: 38, from: store[0][0], to: snapshot.taken_at, floor: 0, limit, title: "Memory against its limit",
        }) : el("div.dim", actor.death_cause?.split("\n")[0]));
    }), more(snapshot.totals.actors, snapshot.actors.length, "actors")];
  },

  training: ({ snapshot: { training } }, width) => (training.length ? training.map((job) => {
    const curves = Object.entries(job.curves);
    return [
      el("p", el("b", job.library), ` ${job.state.toLowerCase()}: round ${job.rounds_done} of ${job.rounds}, on ${job.workers} workers`),
      curves.length ? [
        legend(curves.map(([name, points], index) => [`${name} ${points.at(-1)[1]?.toPrecision(4) ?? "?"}`, colour(index)])
          .concat(job.events.length ? [["workers changed", "var(--bad)"]] : [])),
        lines(curves.map(([, points]) => points), {
          width, height: 150, from: 0, to: job.rounds, marks: job.events, title: "Metrics by round",
          labelX: (round) => `round ${round}`, labelY: (value) => value.toPrecision(3),
        }),
      ] : el("p.dim", "No curves yet. They show for the datasets in evals."),
      job.events.slice(-2).map(([round, text]) => el("p.dim", `Round ${round}: ${text}`)),
    ];
  }) : "No training jobs."),

  timeline({ snapshot }, width) {
    const tasks = [...snapshot.tasks, ...snapshot.history].filter((task) => task.started_at);
    if (!tasks.length) return "No task has run yet.";
    const names = [...new Set(tasks.map((task) => task.name))].sort();
    const paint = (name) => colour(names.indexOf(name));
    const spans = tasks.map((task) => {
      const seconds = task.duration_s ?? snapshot.taken_at - task.started_at;
      return {
        lane: `pid ${task.pid}`, start: task.started_at, end: task.started_at + seconds,
        paint: task.state === "FAILED" ? "var(--bad)" : paint(task.name),
        title: `${task.name}: ${task.state.toLowerCase()}, ${seconds.toPrecision(3)} s`,
      };
    });
    const failed = tasks.some((task) => task.state === "FAILED") ? [["failed", "var(--bad)"]] : [];
    return [legend([...names.slice(0, 12).map((name) => [name, paint(name)]), ...failed]), lanes(spans, width, clock)];
  },

  events: ({ snapshot: { events } }) => (events.length ? events.slice(0, 50).map((event) =>
    el("div.row.timed", el("span.dim", clock(event.at)),
      el("span", el(event.kind === "scaling" ? "b" : "b.bad", event.kind), " ", event.message.split("\n")[0]))) : "No kills, deaths, warnings or scaling so far."),

  groups: ({ snapshot: { groups, totals } }) => (groups.length ? [groups.slice(0, 50).map((group) =>
    el("div.row",
      el("div", el("b", group.name || "unnamed"), ` ${group.state.toLowerCase()}`, el("div", shortId(group.group_id))),
      el("div.dim", `${group.strategy}: `, group.bundles.slice(0, 4).map(bundle).join(" | "), group.bundles.length > 4 && ` and ${group.bundles.length - 4} more`))),
  more(totals.groups, 50, "groups")] : "No placement groups."),

  logs: ({ snapshot: { logs } }) => (logs.length ? logs.slice(0, 50).map((line) =>
    el("p", el("span.dim", `${clock(line.at)} ${line.label} `), line.text.slice(0, 500))) : "Workers have printed nothing."),

  clients: ({ snapshot: { clients } }) => (clients.length ? clients.map((client) =>
    el("div.row", el("div", el("b", client.name || "a program"), ` pid ${client.pid}`),
      el("div.dim", `${client.actors} actors, since ${clock(client.started_at)}`))) : "No program is connected."),
};

function show(data) {
  const problem = data.problem && `${data.problem} ${data.snapshot ? `Below is how it stood at ${clock(data.snapshot.taken_at)}.` : ""}`;
  document.body.classList.toggle("lost", Boolean(problem));
  byId("link").textContent = problem ? "disconnected" : "live";
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem ?? "";
  if (!data.snapshot) return;
  document.querySelector("main").hidden = false;
  byId("address").textContent = `${data.address}, ${data.engine} engine`;
  for (const [id, view] of Object.entries(views)) {
    const box = byId(id);
    if (getSelection().type === "Range" && box.contains(getSelection().anchorNode)) continue; // Someone is copying.
    const content = view(data, box.clientWidth);
    box.replaceChildren(el(typeof content === "string" ? "p.empty" : "div", content));
    if (id === "totals") box.replaceChildren(...box.firstChild.children);
  }
}

let last = {};

async function refresh() {
  if (!document.hidden) {
    try {
      const answer = await fetch("page.json", { headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(5000) });
      last = answer.ok ? await answer.json() : { ...last, problem: "The dashboard has a new token. Open the address that it printed." };
    } catch {
      last = { ...last, problem: "The dashboard's server does not answer. Start `tidegate dashboard` again." };
    }
    show(last);
  }
}

addEventListener("resize", () => last.snapshot && show(last));
(function loop() { refresh().finally(() => setTimeout(loop, 1000)); })();
