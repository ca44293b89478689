"""Any Python code as a layer of a jitted model, and what `loss/` builds on."""
