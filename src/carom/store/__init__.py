"""The stored run folder: its layout, its formats, safe writing, and the summary of its records."""
