"""What targets and outputs mean: encoding, the default loss, and predictions."""
