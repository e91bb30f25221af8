"""Log in to a host over SSH."""

import warnings

# Importing asyncssh sets these off, and they would land in every task's log.
warnings.filterwarnings("ignore", "DSA is deprecated", module="asyncssh")
