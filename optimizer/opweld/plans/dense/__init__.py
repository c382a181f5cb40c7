"""Dense plans: what a model does to each example on its own, in any framework.

Towers, interactions and attention come in more spellings than patterns could list, but are made
of few kinds of op. So a pass translates ops, not layers:

1. It spells each op of its graph in `terms` and `formulas`, which read like NumPy.
2. `regions` groups the ops that `lowering` can turn into the steps of a `program`.
3. `finishing` and `padding` remove work from the steps, and `plan` encodes them.

A plan holds both. The kernel runs the steps on requests of the expected shapes, and the terms on
any other, so that it answers and refuses what the original ops do.
"""
