"""What runs on each node, the same in a pod and on a host. Standard library only, Python 3.8 and later."""
