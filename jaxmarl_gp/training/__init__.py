"""The trial loop, seed batches, executors, the Agent and offline fitting."""
