"""What an operator runs in `execute()`. A DAG file loads none of it, except the base class in `owner.py`."""
