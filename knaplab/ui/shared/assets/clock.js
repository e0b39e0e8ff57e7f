function render({ model, el }) {
  const reset = clockControls(el);
  const follow = () => reset(model.get("seconds"));
  model.on("change:seconds", follow);
  follow();
  return () => reset(0);
}
