function render({ model, el }) {
  const button = smallButton(el, model.get("label"), model.get("hint"));
  const enable = () => (button.disabled = model.get("disabled"));
  model.on("change:disabled", enable);
  enable();

  let asked = false; // Another view of this button must not save the file too.
  button.onclick = () => {
    asked = true;
    tell(model, "download");
  };
  model.on("msg:custom", (name, buffers) => {
    if (!asked) return;
    asked = false;
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([buffers[0]]));
    link.download = name;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  });
}
