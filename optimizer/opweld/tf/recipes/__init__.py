"""Users' own fusions: cuts a block out of a graph, finds its copies, and replaces them.

All of it happens on the flattened canonical graph. `history` and `names` lead there from the names
that a user sees, `cutting` writes the block down, `templates` reads it back, and `matching` turns
that into a pattern for the matcher that the built-in passes use. `replacing` is the pass, and
`verifying` holds each replacement to its pattern. `commands` is what the commands and jobs call.
"""
