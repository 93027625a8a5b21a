"""`task=prompts`: prompts and their answers from a user's CSV or JSONL file, for a pretrained model."""
