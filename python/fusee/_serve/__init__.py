"""`fusee serve`: OpenAI's HTTP interface over files."""
