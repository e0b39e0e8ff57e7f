"""The "Will it fit?" tab: a model, a batch and a device."""
