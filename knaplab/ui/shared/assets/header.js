function render({ el }) {
  el.className += " knap-header";
  el.innerHTML = `<h1>knaplab</h1><p>Which activations to save, and which to recompute</p>`;
  const { dataset, classList } = document.body;
  if (!dataset.voila) return; // JupyterLab has its own themes.
  document.title = "knaplab";
  const button = smallButton(el, "", "Switch between the light and the dark theme");

  function apply(dark) {
    classList.toggle("knap-dark", dark);
    classList.toggle("knap-light", !dark);
    dataset.jpThemeLight = String(!dark);
    button.textContent = dark ? "Light theme" : "Dark theme";
  }

  const chosen = new URLSearchParams(location.search).get("theme") ?? localStorage.knaplabTheme;
  apply(chosen ? /dark/i.test(chosen) : matchMedia("(prefers-color-scheme: dark)").matches);
  button.onclick = () => {
    apply(!classList.contains("knap-dark"));
    localStorage.knaplabTheme = classList.contains("knap-dark") ? "dark" : "light";
  };
}
