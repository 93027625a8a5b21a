"""The paper "Do Language Models Track Entities Across State Changes?": objects in boxes."""
