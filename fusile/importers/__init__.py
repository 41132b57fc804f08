"""Ordinary traceable functions from the files of other frameworks."""
