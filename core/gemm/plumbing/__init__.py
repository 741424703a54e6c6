"""Files, threads and child processes. Nothing here knows of products."""
