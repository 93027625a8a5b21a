"""Objects that are put into boxes, removed and moved: "Do Language Models Track Entities Across State Changes?"."""
