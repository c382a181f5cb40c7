"""The example models, by kind. Each builder writes one into a folder, and describes it."""
