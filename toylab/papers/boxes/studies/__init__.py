"""The studies of "Do Language Models Track Entities Across State Changes?", on the boxes task."""
