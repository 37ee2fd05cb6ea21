"""What any forward pass runs on: the device, the arrays of its batch, and graphs."""
