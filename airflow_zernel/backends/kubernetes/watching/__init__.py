"""From objects, events and logs to facts about a generation."""
