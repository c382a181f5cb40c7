"""Reads the user's own requests from files.

    file ▶ table ▶ chunks of columns ▶ cells of the inputs' types ▶ batches

JSON bodies and prediction logs are whole requests already, and skip the steps in the middle.
"""
