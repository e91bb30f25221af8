"""What is packed for the nodes: the user's code, and the agent."""
