"""The daemon: sockets, workers, timeouts and DNS lookups."""
