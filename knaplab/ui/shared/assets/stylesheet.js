// ipywidgets gives a slider's handle no name, so lend it its label's before a reader announces it.
function nameSliders() {
  for (const handle of document.querySelectorAll(".knap .noUi-handle:not([aria-label])")) {
    const label = handle.closest(".widget-slider").querySelector(".widget-label");
    handle.setAttribute("aria-label", label.textContent);
  }
}

// JupyterLab takes a letter typed in a menu for one of its shortcuts, unless it is told not to.
// Its shortcuts match the focused element itself, so marking the panel would not do.
function keepKeys({ target }) {
  if (target.closest?.(".knap")) target.setAttribute("data-lm-suppress-shortcuts", "true");
}

function render({ el }) {
  el.style.display = "none";
  setTimeout(nameSliders, 1000);
  document.addEventListener("focusin", nameSliders);
  document.addEventListener("focusin", keepKeys);
}
