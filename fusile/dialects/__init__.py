"""The array dialect and the tile dialect: types, op tables, builders and verifiers."""
