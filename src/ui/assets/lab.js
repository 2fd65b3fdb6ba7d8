// Shows the chosen conversation under the chosen setting, and applies a cut's plan as the proxy does.
const [conversation, setting, cut] = ["conversation", "setting", "cut"].map((id) => document.getElementById(id));
let data;

/** @param {string} tag @param {string} className @param {...(Node|string)} children */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** Literal pieces are pleat's own words. Quotes count UTF-8 bytes. @param {Array<string|object>} pieces */
function spell(pieces) {
  return pieces.map((piece) => {
    if (typeof piece === "string") return element("mark", "", piece);
    const bytes = new TextEncoder().encode(data.items[piece.item].parts[piece.part].text);
    return new TextDecoder().decode(bytes.subarray(piece.start, piece.end));
  });
}

/** @param {{gaps: object[], edits: object[], notes?: string}} plan @param {number} count */
function historyUnder(plan, count) {
  const edits = new Map(plan.edits.map((edit) => [`${edit.item} ${edit.part}`, edit.text]));
  return data.items.slice(0, count).flatMap((item, index) => {
    if (item.role !== "system" && plan.gaps.some((gap) => gap.from <= index && index < gap.to)) return [];
    const gap = plan.gaps.find((gap) => gap.to === index);
    const parts = item.parts.flatMap((part, number) => {
      const edit = edits.get(`${index} ${number}`);
      if (edit?.length === 0 || (gap && item.role === "user" && part.call)) return [];
      return [element("pre", part.kind, ...(edit ? spell(edit) : [part.text]))];
    });
    const note = gap?.note.length ? [element("div", `turn by-${plan.notes}`, element("pre", "", ...spell(gap.note)))] : [];
    const isRemoved = parts.length === 0 && item.parts.length > 0;
    const turn = element("div", `turn by-${item.role}`, element("small", "", `${index} ${item.role}`), ...parts);
    return isRemoved ? note : [...note, turn];
  });
}

function showCut() {
  const { cuts } = data.runs[setting.selectedIndex];
  const chosen = cuts[cut.selectedIndex];
  const plans = { before: cuts[cut.selectedIndex - 1]?.plan ?? { gaps: [], edits: [] }, after: chosen?.plan };
  for (const [side, plan] of Object.entries(plans)) {
    const turns = chosen ? historyUnder(plan, chosen.items) : ["This setting made no cut in this conversation."];
    document.getElementById(side).replaceChildren(...turns);
  }
}

function showRun() {
  const run = data.runs[setting.selectedIndex];
  document.getElementById("prompts").innerHTML = run.chart;
  const name = ({ step, before, after }) => `Round-trip ${step + 1}: ${before.toLocaleString()} to ${after.toLocaleString()} tokens`;
  cut.replaceChildren(...run.cuts.map((made) => new Option(name(made))));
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
showConversation();
