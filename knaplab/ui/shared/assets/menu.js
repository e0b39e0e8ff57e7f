// Opens the list beside it. A choice, Escape or a click elsewhere closes it.
function render({ el }) {
  const button = smallButton(el, "Download", "Choose a file to download");
  const open = (isOpen) => {
    if (!isOpen && el.parentElement?.contains(document.activeElement)) button.focus();
    button.setAttribute("aria-expanded", isOpen);
  };
  const listening = new AbortController();
  const options = { signal: listening.signal, capture: true };
  open(false);
  document.addEventListener("click", ({ target }) => open(target === button && button.ariaExpanded === "false"), options);
  document.addEventListener("keydown", ({ key }) => key === "Escape" && open(false), options);
  return () => listening.abort();
}
