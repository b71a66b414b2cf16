"""From data as users have it to batches of tensors."""
