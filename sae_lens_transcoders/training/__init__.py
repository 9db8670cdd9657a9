"""Training: settings, activations, the step, the run and its checkpoints."""
