// Names come from users, so the page is built from text nodes and never from markup.
import { Timeline } from "./timeline.js";

const byId = (id) => document.getElementById(id);
const timeline = new Timeline(byId("timeline"), byId("window"), byId("detail"));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function reading(label, text, part, whole) {
  if (!text) return [];
  if (!whole) return [element("dt", "", label), element("dd", "wide", text)];
  const fill = element("div", "");
  fill.style.width = `${Math.min(100, (100 * part) / whole)}%`;
  return [element("dt", "", label), element("dd", "track", fill), element("dd", "", text)];
}

function card({ load, held, sensors, readings }, index) {
  const { name, state, memory, problem, node } = load.status;
  const rows = reading("Jobs hold", held, load.used, memory);
  if (sensors) {
    const [use, used, heat, power, others] = readings;
    rows.push(
      ...reading("Card memory", used, sensors.used, sensors.memory),
      ...reading("Use", use, sensors.use, 100),
      ...reading("Power", power, sensors.power, sensors.power_limit),
      ...reading("Temperature", heat, sensors.temperature, 100),
      ...reading("Other programs", others || "none"),
    );
  }
  rows.push(...reading("Jobs running", String(load.running)));
  const title = element("h2", "", `${index} · ${name}${node && ` on ${node}`}`);
  const heading = element("div", "bar", title, element("span", `state ${state}`, state));
  return element("section", "", heading, element("dl", "", ...rows), element("p", "bad", problem));
}

function fill(table, [headings, rows]) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", String(cell))));
  if (!rows.length) return table.replaceChildren(element("caption", "", table.dataset.empty));
  table.replaceChildren(row("th", headings.split(" ")), ...rows.map((cells) => row("td", cells)));
}

async function fetchData() {
  const response = await fetch("data", { signal: AbortSignal.timeout(5000) }).catch(() => {
    throw new Error("No answer from gpusched dashboard, or from its daemon.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

let isPaused = false;
let problem = "";

function showConnection() {
  const textContent = isPaused ? "Paused" : problem || "Live";
  document.body.classList.toggle("stale", problem !== "");
  Object.assign(byId("connection"), { textContent, className: problem && "bad" });
}

async function refresh() {
  try {
    const data = await fetchData();
    byId("devices").replaceChildren(...data.devices.map(card));
    for (const [id, table] of Object.entries(data.tables)) fill(byId(id), table);
    timeline.show(data.spans, data.now);
    problem = "";
  } catch (error) {
    problem = error.message;
  }
  showConnection();
}

byId("pause").onclick = () => {
  isPaused = !isPaused;
  byId("pause").ariaPressed = isPaused;
  showConnection();
};

for (;;) {
  if (!isPaused && !document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, 1000));
}
