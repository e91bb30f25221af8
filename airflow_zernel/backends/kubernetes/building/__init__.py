"""From a target's arguments to the objects that are submitted."""
