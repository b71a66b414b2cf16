"""The loop, the step, and what they run on."""
