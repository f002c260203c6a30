"""Training a packed model against its source, with the gate on."""
