// ipywidgets gives a slider's handle no name, so lend it its label's before a reader announces it.
function nameSliders() {
  for (const handle of document.querySelectorAll(".knap .noUi-handle:not([aria-label])")) {
    const label = handle.closest(".widget-slider").querySelector(".widget-label");
    handle.setAttribute("aria-label", label.textContent);
  }
}

function render({ el }) {
  el.style.display = "none";
  setTimeout(nameSliders, 1000);
  document.addEventListener("focusin", nameSliders);
  return () => document.removeEventListener("focusin", nameSliders);
}
