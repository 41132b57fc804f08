"""The architecture library's parts beside the same models in PyTorch, SciPy or NumPy.

Each family's module has `CASES`: for each case and contender, a function that sets it up and returns what to time.
"""

FAMILIES: tuple[str, ...] = (
    "attention",
    "agents",
    "autoencoders",
    "diffusion",
    "gans",
    "recurrent",
    "sparse",
    "state_space",
)
