// The browser of trials. What a model wrote reaches the page through textContent alone.
const trials = JSON.parse(document.getElementById("data").textContent);
const pickers = ["source", "opponent", "trial"].map((id) => document.getElementById(id));
const signed = (value) => (value < 0 ? "" : "+") + value.toFixed(2);

function element(tag, className, text, ...children) {
  const made = Object.assign(document.createElement(tag), { className, textContent: text });
  made.append(...children);
  return made;
}

function showStep(step) {
  const facts = [step.phase === "reflect" ? "Reflection" : `Turn ${step.turn + 1}`];
  if (step.status !== "ok") facts.push(step.status.replace("_", " "));
  if (step.phase === "play") facts.push(`action ${step.answer ?? "none"}`, `training reward ${signed(step.reward)}`);
  if (step.advantage !== null) facts.push(`return ${signed(step.step_return)}`, `advantage ${signed(step.advantage)}`);
  const text = element("pre", "", "", element("span", "prompt", step.prompt), element("mark", "reply", step.reply));
  return element("div", `step ${step.phase}`, "", element("p", "note", facts.join(" · ")), text);
}

function showTrial(trial) {
  return trial.episodes.flatMap((episode, number) => [
    element("h3", "", `Episode ${number + 1}: reward ${signed(episode.reward)}`),
    ...trial.steps.filter((step) => step.episode === number && step.phase === "play").map(showStep),
    element("p", "recap", episode.recap),
    ...trial.steps.filter((step) => step.episode === number + 1 && step.phase === "reflect").map(showStep),
  ]);
}

function describe(trial) {
  return `${trial.trial}, seat ${trial.seat}: ${trial.episodes.map((episode) => signed(episode.reward)).join(" ")}`;
}

// Each picker offers what the ones before it leave, and keeps its choice if that is still there.
function update() {
  let left = trials;
  for (const picker of pickers) {
    const chosen = picker.value;
    const valueOf = (trial) => String(trial[picker.id]);
    const labels = new Map(left.map((trial) => [valueOf(trial), picker.id === "trial" ? describe(trial) : valueOf(trial)]));
    picker.replaceChildren(...[...labels].map(([value, label]) => new Option(label, value, false, value === chosen)));
    left = left.filter((trial) => valueOf(trial) === picker.value);
  }
  document.getElementById("steps").replaceChildren(...showTrial(left[0]));
}

pickers.forEach((picker) => picker.addEventListener("change", update));
update();
