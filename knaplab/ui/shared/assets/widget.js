// anywidget gives a module 2 s to load, and after that drops every message from the kernel for good.
// Where that has happened, take the messages past it, and ask for the state that was missed.
async function revive(model) {
  const inner = await model.widget_manager.get_model(model.get("_own_id"));
  try {
    await inner._handle_comm_msg({ content: { data: { method: "none" } } });
  } catch {
    const plain = Object.getPrototypeOf(Object.getPrototypeOf(inner));
    inner._handle_comm_msg = plain._handle_comm_msg.bind(inner);
    inner.comm.on_msg(inner._handle_comm_msg);
    inner.comm.send({ method: "request_state" });
  }
}

// Voila closes its connection as soon as a reload is asked for, while the page and its timers live on.
function tell(model, message, buffers) {
  if (!model.widget_manager.kernel?.isDisposed) model.send(message, undefined, buffers);
}

function smallButton(parent, label, hint) {
  const button = parent.appendChild(document.createElement("button"));
  Object.assign(button, { className: "jupyter-button knap-small", textContent: label, title: hint });
  return button;
}

export default {
  async render(context) {
    await revive(context.model).catch(console.warn);
    return render(context);
  },
};
