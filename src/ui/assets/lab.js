// Shows the chosen conversation under the chosen setting. pleat has written and escaped all of the markup.
const [conversation, setting, cut] = ["conversation", "setting", "cut"].map((id) => document.getElementById(id));
let data;

function showCut() {
  const fragments = data.runs[setting.selectedIndex].cuts[cut.selectedIndex]?.history ?? [];
  document.getElementById("marked").innerHTML = fragments.map((number) => data.fragments[number]).join(data.separator);
}

function showRun() {
  const run = data.runs[setting.selectedIndex];
  document.getElementById("steps").innerHTML = run.steps;
  cut.replaceChildren(...run.cuts.map(({ name }) => new Option(name)));
  cut.hidden = run.cuts.length === 0;
  showCut();
}

async function showConversation() {
  const packed = document.querySelectorAll(".packed")[conversation.selectedIndex].content.textContent;
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  showRun();
}

conversation.onchange = showConversation;
setting.onchange = showRun;
cut.onchange = showCut;
showConversation().then(() => {
  // The page opens on a cut, if any setting has made one.
  setting.selectedIndex = Math.max(data.runs.findIndex((run) => run.cuts.length > 0), 0);
  showRun();
});
