"""The user's own requests: reads them from files, and replays them through two models.

    file ▶ table ▶ chunks of columns ▶ cells of the inputs' types ▶ batches ▶ both models

JSON bodies and prediction logs are whole requests already, and skip the steps in the middle.
"""
