// A server drops messages over 10 MiB in silence, so a file travels in pieces.
const PIECE = 4 * 2 ** 20;

function render({ model, el }) {
  const button = smallButton(el, model.get("label"), model.get("hint"));
  const input = el.appendChild(document.createElement("input"));
  button.onclick = () => input.click();
  input.type = "file";
  input.hidden = true;
  input.onchange = async () => {
    const file = input.files[0];
    if (!file) return;
    const { name, size } = file;
    if (size > model.get("limit")) {
      tell(model, { name, size, start: 0 });
    } else {
      const bytes = await file.arrayBuffer();
      for (let start = 0; start === 0 || start < size; start += PIECE) {
        tell(model, { name, size, start }, [bytes.slice(start, start + PIECE)]);
      }
    }
    input.value = ""; // So that the same file, corrected, can be chosen again.
  };
}
