"""The build: graph, staleness, scheduling, the lock, publishing and the cache. It knows no tensors."""
