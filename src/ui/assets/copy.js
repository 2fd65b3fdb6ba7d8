// The button beside a command.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".command button")) return;
  const command = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(command.textContent);
    target.textContent = "Copied";
  } catch {
    // Browsers keep the clipboard from pages that come by plain HTTP from another machine.
    getSelection().selectAllChildren(command);
    target.textContent = "Press Ctrl+C";
  }
});
