"""Planning a load, and sending it to a server or an engine in real time."""
