"""Feature columns as plain values, whatever format or ops spelled them.

pieces        what all of these are made of
expressions   what is computed from each value of a feature: its id, and whether to keep it
tensors       steps that stand for parsing, splitting and other ops before a column
shapes        views, which the kernel replays on each request's shapes
column        a column, and the groups in which columns meet
script        numbers the steps of some groups, which gives one op's plan
"""
