"""The web UI. Pages are rendered on the server, with no build step and no cross-origin resources."""
