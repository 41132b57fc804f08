"""Generative adversarial networks: a generator and a critic, each trained against the other."""
