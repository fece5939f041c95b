"""Statistics that depend on numpy only."""
