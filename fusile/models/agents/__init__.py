"""Reinforcement learning: agents that act and learn as pure functions, and the loop that runs them."""
