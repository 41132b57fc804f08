"""Diffusion models. All parts write a noisy sample as x = data + sigma * noise, and call sigma its level.

Where a paper has sqrt(a) * data + sqrt(1 - a) * noise, that is x / sqrt(1 + sigma**2), and a = 1 / (1 + sigma**2).
"""
