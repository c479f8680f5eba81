const token = new URLSearchParams(location.search).get("token");
const report = byId("data").textContent ? JSON.parse(byId("data").textContent) : null;
const filters = { state: byId("state"), name: byId("name"), id: byId("program") };
const selection = () => Object.fromEntries(Object.entries(filters).map(([part, input]) => [part, input.value.trim()]));
const isFiltered = () => Object.values(selection()).some(Boolean);

let last = {}; // What is shown.
let cluster = "", isChosen = false;
const clustersSeen = new Set();
let newest = null; // A new cluster that the page has not turned to.
let filtered = null; // The rows that pass the filters.
let opened = null; // The record that is open: its id, and the rows that were found for it.

function options(id, entries, value) {
  patch(byId(id), el("select", entries.map(([key, words]) => Object.assign(keyed(`:${key}`, el("option", words)), { value: key }))));
  if (byId(id).value !== value) byId(id).value = entries.some(([key]) => key === value) ? value : entries[0]?.[0];
}

function show(data) {
  const problem = data.problem && `${data.problem} ${data.snapshot ? `Below is how it stood at ${clock(data.snapshot.taken_at)}.` : ""}`;
  const end = ending(data, report?.outcome), clusters = data.clusters ?? [];
  document.body.classList.toggle("lost", Boolean(problem) && !report);
  byId("link").textContent = report ? "report" : data.has_ended ? "ended" : problem ? "disconnected" : "live";
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem ?? "";
  byId("ending").hidden = !end.length;
  draw("ending", end);
  byId("cluster").hidden = clusters.length < 2;
  options("cluster", clusters.map((each) => [each.key, `${each.title} at ${each.address}${each.has_ended ? ", ended" : ""}`]), data.key);
  const fresh = clusters.find((each) => each.key === newest && each.key !== data.key);
  byId("news").hidden = !fresh;
  draw("news", [fresh && [`There is a new program: ${fresh.title}. `, Object.assign(el("button.link", "Show it"), { id: "turn" })]]);
  document.querySelector("main").hidden = !data.snapshot;
  if (!data.snapshot) return;
  draw("address", [`${data.address}, ${data.engine} engine`]);
  byId("program").hidden = Object.keys(data.programs).length < 2;
  options("program", [["", "any program"], ...Object.entries(data.programs)], byId("program").value);
  byId("why").parentElement.hidden = data.has_ended && !data.why.length;
  for (const id of ["maps", "profiles"]) byId(id).parentElement.hidden = !data.snapshot[id].length;
  const logs = byId("logs"), wasAtTheEnd = logs.scrollTop + logs.clientHeight >= logs.scrollHeight - 8;
  const widths = Object.keys(views).map((id) => byId(id).clientWidth);
  Object.entries(views).forEach(([id, view], place) => draw(id, view(data, widths[place])));
  showWork();
  if (wasAtTheEnd) logs.scrollTop = logs.scrollHeight;
}

function showWork() {
  const found = isFiltered() ? filtered ?? narrowed(last.snapshot, selection()) : last.snapshot;
  draw("tasks", taskTable(last, found, isFiltered()));
  draw("actors", actorTable(last, found, isFiltered()));
  byId("record").hidden = !opened;
  const news = byId("news").hidden ? [] : el("p.dim", "There is a new program. Close this record to see it.");
  if (opened) draw("details", [keyed("news", el("div", news)), recordView(opened.id, opened.found, last)]);
}

async function ask(path, query) {
  const answer = await fetch(`${path}?${new URLSearchParams({ ...query, cluster })}`, {
    headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(10000),
  });
  return answer.ok ? answer.json() : { ...last, problem: "The dashboard has a new token. Open the address that it printed." };
}

async function find(query) {
  const found = report ? narrowed(last.whole, query) : await ask("find.json", query).catch(() => null);
  return found?.tasks ? found : null;
}

async function refreshWork() {
  if (!last.snapshot) return;
  const wanted = JSON.stringify([cluster, selection()]), record = opened;
  const [rows, found] = await Promise.all([isFiltered() ? find({ ...selection(), brief: 1 }) : null, record && find({ id: record.id })]);
  if (wanted === JSON.stringify([cluster, selection()])) filtered = rows;
  if (record) record.found = found ?? record.found ?? narrowed({ ...last.snapshot, failures: last.failures.map((group) => group.latest) }, { id: record.id });
  showWork();
}

function choose(key) {
  [cluster, filtered, opened, newest] = [key, null, null, null];
}

async function read() {
  if (report) {
    const page = report.pages.find((each) => each.key === cluster) ?? report.pages[0];
    return { problem: page ? null : "It started no cluster, so there is no more to show.", ...page, clusters: report.clusters };
  }
  try {
    const data = await ask("page.json", {}), first = data.clusters?.[0]?.key;
    // It turns to a new program, as `tidegate status` does, but stays with one that ends.
    if (first && !clustersSeen.has(first) && first !== data.key) newest = first;
    if (first) clustersSeen.add(first);
    if (!newest || isChosen || opened) return data;
    choose(newest);
    return await ask("page.json", {});
  } catch {
    return { ...last, problem: "The dashboard's server does not answer. Start `tidegate dashboard` again." };
  }
}

async function refresh() {
  const asked = cluster, data = await read();
  if (cluster !== asked && cluster !== data.key) return; // Another was chosen meanwhile.
  last = data;
  cluster = data.key ?? "";
  for (const each of data.clusters ?? []) clustersSeen.add(each.key);
  show(last);
  await refreshWork();
}

function openRecord(id) {
  const opener = opened?.opener ?? document.activeElement;
  opened = id ? { id, opener } : null;
  showWork();
  (id ? byId("record") : opener).focus({ preventScroll: true });
  refreshWork();
}

byId("cluster").addEventListener("change", ({ target }) => {
  isChosen = true;
  choose(target.value);
  refresh();
});
for (const input of Object.values(filters)) {
  input.addEventListener("input", () => {
    filtered = null;
    showWork();
    refreshWork();
  });
}
addEventListener("click", ({ target }) => {
  const id = target.closest("[data-record]")?.dataset.record;
  const isCopying = !target.closest("button") && !getSelection().isCollapsed;
  if (id && !isCopying) openRecord(id);
  if (target.id === "turn") {
    choose(newest);
    refresh();
  } else if (target.closest("[data-column]")) {
    sortBy(target.closest("[data-column]").dataset);
    show(last);
  }
});
byId("close").addEventListener("click", () => openRecord(null));
addEventListener("keydown", ({ key }) => key === "Escape" && opened && openRecord(null));
addEventListener("resize", () => last.snapshot && show(last));

(async function loop() {
  const began = performance.now();
  try {
    if (report || !document.hidden) await refresh();
  } finally { // Where answers are slow, they are costly, so ask less often.
    if (!report) setTimeout(loop, Math.min(5000, Math.max(1000, 5 * (performance.now() - began))));
  }
})();
