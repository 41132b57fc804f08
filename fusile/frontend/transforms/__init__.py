"""Transforms and control flow: each traces a function into a body, and writes ops that are made from it."""
