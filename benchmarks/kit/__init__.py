"""What the rows share: loads, instruments and the table."""
