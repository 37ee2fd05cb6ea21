"""`inflight check`: testing and timing the kernels and the engine on this device."""
