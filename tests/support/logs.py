"""A log for the core and the backends that a test can read."""


class ListLog(list):
    """Every entry, in order. A warning begins with `WARNING: `."""

    def info(self, text):
        self.append(text)

    def warning(self, text):
        self.append(f"WARNING: {text}")
