// Sorting tables, and the browser of trials. What a model wrote reaches the page through textContent alone.
const LISTS = {
  first: "the first trials",
  worst: "worst reward",
  worst_by_opponent: "worst reward, one trial an opponent",
  invalid: "most invalid replies",
  failed: "failed trials",
};
const signed = (value) => (value < 0 ? "" : "+") + value.toFixed(2);
const counted = (count, one, many) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

function element(tag, className, text, ...children) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  made.append(...children);
  return made;
}

// A second click turns the order round. Empty cells stay last.
function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const compare = (first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (!heading.cellIndex) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    return !a.dataset.value - !b.dataset.value || sign * (a.dataset.value - b.dataset.value) || 0;
  };
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  body.append(...[...body.rows].sort(compare));
}

function unpack(steps) {
  let prompt = "";
  return steps.map(([skipped, shared, episode, turn, phase, added, reply, answer, status, reward, stepReturn, advantage]) => {
    prompt = [...prompt].slice(0, shared).join("") + added; // Python counts code points.
    return { skipped, episode, turn, phase, prompt, reply, answer, status, reward, stepReturn, advantage };
  });
}

function showStep(step) {
  const facts = [step.phase === "reflect" ? "Reflection" : `Turn ${step.turn + 1}`];
  if (step.status !== "ok") facts.push(step.status.replace("_", " "));
  if (step.phase === "play") facts.push(`action ${step.answer ?? "none"}`);
  if (step.phase === "play" && step.reward !== undefined) facts.push(`training reward ${signed(step.reward)}`);
  if (step.advantage !== undefined) facts.push(`return ${signed(step.stepReturn)}`, `advantage ${signed(step.advantage)}`);
  const text = element("pre", "", "", element("span", "prompt", step.prompt), element("mark", "reply", step.reply));
  const gap = step.skipped ? [element("p", "gap", `${counted(step.skipped, "step is", "steps are")} left out.`)] : [];
  return [...gap, element("div", `step ${step.phase} ${step.status}`, "", element("p", "note", facts.join(" · ")), text)];
}

function showTrial(trial) {
  const steps = unpack(trial.steps);
  const parts = trial.episodes.flatMap(([number, reward, recap]) => [
    element("h3", "", `Episode ${number + 1}` + (reward === null ? "" : `: reward ${signed(reward)}`)),
    ...steps.filter((step) => step.episode === number && step.phase === "play").flatMap(showStep),
    element("p", "recap", recap),
    ...steps.filter((step) => step.episode === number + 1 && step.phase === "reflect").flatMap(showStep),
  ]);
  return trial.traceback ? [...parts, element("pre", "warning", trial.traceback)] : parts;
}

function describe(trial) {
  const seat = trial.seat === null ? "" : `, seat ${trial.seat}`;
  const invalid = trial.invalid ? `, ${counted(trial.invalid, "invalid reply", "invalid replies")}` : "";
  return `${trial.trial}, ${trial.opponent}${seat}: ${trial.rewards.map(signed).join(" ") || "failed"}${invalid}`;
}

// Fills a picker with [value, label] pairs, and returns its choice. It keeps the old one if that is still there.
function offer(id, options) {
  const picker = document.getElementById(id);
  const chosen = picker.value;
  picker.replaceChildren(...[...new Map(options)].map(([value, label]) => new Option(label, value, false, value === chosen)));
  return picker.value;
}

// Each picker offers what the ones before it leave.
function browse(trials) {
  const list = offer("list", Object.entries(LISTS).filter(([name]) => trials.some((trial) => name in trial.ranks)));
  let left = trials.filter((trial) => list in trial.ranks);
  const source = offer("source", left.map((trial) => [trial.source, trial.source]));
  left = left.filter((trial) => trial.source === source).sort((a, b) => a.ranks[list] - b.ranks[list]);
  const opponent = offer("opponent", [["", "any opponent"], ...left.map((trial) => [trial.opponent, trial.opponent])]);
  left = left.filter((trial) => !opponent || trial.opponent === opponent);
  const number = offer("trial", left.map((trial) => [String(trial.trial), describe(trial)]));
  document.getElementById("steps").replaceChildren(...showTrial(left.find((trial) => String(trial.trial) === number)));
}

for (const heading of document.querySelectorAll(".sortable thead th")) heading.addEventListener("click", () => sortBy(heading));

if (document.getElementById("data")) {
  const trials = JSON.parse(document.getElementById("data").textContent);
  document.querySelector(".pickers").addEventListener("change", ({ target }) => {
    if (target.id !== "trial") document.getElementById("trial").replaceChildren(); // A new list opens at its top.
    browse(trials);
  });
  browse(trials);
}
