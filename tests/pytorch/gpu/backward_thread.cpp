// Hands PyTorch's thread-local state to another thread, as autograd's engine does for a GPU's.

#include <ATen/ThreadLocalState.h>

extern "C" {

at::ThreadLocalState* capture() { return new at::ThreadLocalState; }

void adopt(at::ThreadLocalState* state) {
  at::ThreadLocalState::setThreadLocalState(*state);
  delete state;
}
}
