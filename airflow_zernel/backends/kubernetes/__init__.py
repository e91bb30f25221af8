"""Jobs as pods. Objects are plain dicts throughout, which cost a fraction of the official client's models."""
