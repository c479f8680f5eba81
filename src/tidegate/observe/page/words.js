const count = (number) => (number ?? 0).toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const clock = (at) => (at ? new Date(at * 1000).toLocaleTimeString("en-GB") : "");
const firstLine = (text) => text?.split("\n")[0];
const shortId = (id) => el("span.id.dim", id.length > 32 ? id.slice(0, 16) : id);

function size(bytes) {
  if (bytes === null || bytes === undefined) return "";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toPrecision(3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function duration(seconds) {
  if (seconds === null) return "";
  if (seconds >= 600) return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
  return seconds < 1 ? `${+(seconds * 1000).toPrecision(2)} ms` : `${seconds.toFixed(seconds < 100 ? 1 : 0)} s`;
}

const amount = (name, value) => (name.endsWith("memory") ? size(value) : +value.toFixed(4));
const bundle = (amounts) => Object.entries(amounts).map(([name, value]) => `${amount(name, value)} ${name}`).join(", ");

const rate = (perS) => `${perS < 100 ? +perS.toPrecision(3) : count(Math.round(perS))}/s`;

const hasFailed = (work) => work.failed || (work.state === "FAILED" && !work.cancelled);

// What the program has brought about is told from what has gone wrong.
function stateOf(work, data) {
  if (work.state === "DEAD") return work.failed ? "died" : "ended";
  if (work.cancelled) return "cancelled";
  const word = work.state.toLowerCase().replaceAll("_", " ");
  return data.has_ended && !["FINISHED", "FAILED"].includes(work.state) ? `${word} at the end` : word;
}

