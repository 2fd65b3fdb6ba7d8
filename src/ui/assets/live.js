// Fetches the page again every few seconds, and keeps what the reader has ticked or opened.
const PAUSE_MS = 3000;
let shown = document.querySelector("main").innerHTML;

async function refresh() {
  const query = new URLSearchParams(location.search);
  query.set("only", "figures");
  const response = await fetch(`${location.origin}${location.pathname}?${query}`);
  if (!response.ok) throw new Error(response.statusText);
  const next = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main");
  if (next.innerHTML === shown || !getSelection().isCollapsed) return;
  shown = next.innerHTML;
  const ticked = new Set([...document.querySelectorAll("input:checked")].map((box) => box.value));
  for (const box of next.querySelectorAll("input")) box.checked = ticked.has(box.value);
  for (const details of next.querySelectorAll("details")) details.open = document.getElementById(details.id)?.open;
  document.querySelector("main").replaceWith(next);
}

async function keepFresh() {
  if (!document.hidden) {
    const status = await refresh().then(() => "live", () => "not reachable");
    Object.assign(document.getElementById("status"), { textContent: status, className: status === "live" ? "live" : "" });
  }
  setTimeout(keepFresh, PAUSE_MS);
}

keepFresh();
