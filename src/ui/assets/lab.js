// Shows the conversation, setting and cut that the address names, so that Back and a reload show the same again.
// pleat has written and escaped all of the markup.
const selectors = ["conversation", "setting", "cut"].map((id) => document.getElementById(id));
const [conversation, setting, cut] = selectors;
const shown = {};

async function unpack(index) {
  const packed = document.querySelectorAll(".packed")[index].content.textContent;
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function select(selector, address) {
  const named = selector.options[address.get(selector.id)];
  selector.selectedIndex = (named ?? selector.querySelector("[selected]"))?.index ?? 0;
  return selector.selectedIndex;
}

// Marks the first place where a cut has removed this text, and unfolds what hides it.
function markRemoved(text) {
  const holder = [...document.querySelectorAll("#marked .removed pre")].find((it) => it.textContent.includes(text));
  const node = [...(holder?.childNodes ?? [])].find((it) => it.data?.includes(text));
  if (!node) return holder;
  const [range, mark] = [new Range(), document.createElement("mark")];
  range.setStart(node, node.data.indexOf(text));
  range.setEnd(node, range.startOffset + text.length);
  range.surroundContents(mark);
  for (let fold = mark; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  return mark;
}

async function show() {
  const hash = location.hash;
  const address = new URLSearchParams(hash.slice(1));
  const [chosen, chosenSetting] = [select(conversation, address), select(setting, address)];
  if (shown.conversation !== chosen) Object.assign(shown, { conversation: chosen, data: unpack(chosen) });
  const data = await shown.data;
  if (hash !== location.hash) return;

  const run = data.runs[chosenSetting];
  if (shown.run !== run) {
    shown.run = run;
    for (const option of conversation.options) {
      const fault = option.dataset.faults.split(",")[chosenSetting];
      option.text = option.dataset.name + (fault ? ` (${fault})` : "");
    }
    document.getElementById("steps").innerHTML = run.steps;
    cut.replaceChildren(...run.cuts.map(({ name }) => new Option(name)));
    cut.hidden = run.cuts.length === 0;
  }
  const chosenCut = run.cuts[select(cut, address)];
  const marked = document.getElementById("marked");
  if (shown.cut !== chosenCut || marked.querySelector("mark")) {
    shown.cut = chosenCut;
    marked.innerHTML = (chosenCut?.history ?? []).map((number) => data.fragments[number]).join(data.separator);
  }
  marked.querySelector(".found")?.classList.remove("found");
  const missing = document.getElementById(address.get("missing"));
  const place = missing ? (markRemoved(missing.textContent) ?? marked) : document.getElementById(address.get("at"));
  place?.closest("#starved")?.setAttribute("open", "");
  place?.classList.add("found");
  place?.scrollIntoView();
}

function addressOf(changes) {
  const chosen = Object.fromEntries(selectors.map((it) => [it.id, Math.max(it.selectedIndex, 0)]));
  return `#${new URLSearchParams({ ...chosen, ...changes })}`;
}

for (const selector of selectors) {
  selector.onchange = () => (location.hash = addressOf(selector === cut ? {} : { cut: 0 }));
}
// A link within a run keeps the conversation and the setting.
document.querySelector("main").onclick = (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link) return;
  event.preventDefault();
  // Back then leads to the step whose link was followed.
  const step = link.closest("#starved tr");
  if (step) history.replaceState(null, "", addressOf({ at: step.id }));
  const target = link.getAttribute("href").slice(1);
  const named = target.includes("=") ? new URLSearchParams(target) : [["at", target]];
  const address = addressOf(Object.fromEntries(named));
  if (address === location.hash) show();
  else location.hash = address;
};
addEventListener("hashchange", show);
show();
