"""The studies of "Do Language Models Track Entities Across State Changes?": one file each, with its claims."""
