"""MLPR's Q-table ensemble and state-space partition."""
