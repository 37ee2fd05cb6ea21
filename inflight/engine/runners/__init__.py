"""What executes a step on a device."""
