"""What a person sees. The server renders it all, and every form works without script."""
