"""Run a manifest that the user wrote, of any kind, with no agent in its pods."""
