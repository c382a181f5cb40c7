"""Ranking requests score a few users against many candidates. Nothing here knows a model format.

`sides` finds the work that could be done once for each user, and `layouts` the requests' part in
it: which inputs are the users', and how to make a request with given users.
"""
