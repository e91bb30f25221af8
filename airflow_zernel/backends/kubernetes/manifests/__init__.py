"""The strategy for a manifest that the user wrote. No agent runs, and its controller gives the verdict."""
