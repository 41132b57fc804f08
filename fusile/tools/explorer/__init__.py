"""Pictures of a program: the page that `Program.report` writes, and the graph that a notebook shows."""
