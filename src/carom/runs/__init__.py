"""The work of a run: crafting images into a folder, scoring victims on them, and resuming."""
