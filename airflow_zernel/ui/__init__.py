"""The Training tab: its model (`view.py`), its publisher, its routes and its page (`static/`)."""
